"""The parts of a search that need no engine: its space, a trial, and choosing the best."""
