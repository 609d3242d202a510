"""From an experiment and its data to a checked plan."""
