"""Run a search's trials on Ray Tune."""
