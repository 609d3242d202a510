"""What a run or a search keeps, in a local folder or under a URI."""
