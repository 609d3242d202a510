"""Store the files of a run or a search, in a local folder or under a URI."""
