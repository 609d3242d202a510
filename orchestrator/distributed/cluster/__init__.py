"""Start or join Ray, and find what fits on it."""
