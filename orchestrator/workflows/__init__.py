"""The sequence of steps behind each command."""
