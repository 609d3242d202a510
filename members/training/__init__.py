"""The training loop, with its optimisers and schedules."""
