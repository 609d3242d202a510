"""Several runs that share one set of workers: `study`, `repeat` and `run-best`."""
