"""What needs Ray Data."""
