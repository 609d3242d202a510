"""The actor: a worker that trains members, and runs any other task."""
