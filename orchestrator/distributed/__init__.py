"""Start or join Ray, submit jobs to it, and serve a predictor on it."""
