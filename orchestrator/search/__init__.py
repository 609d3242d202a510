"""The search: for a run's own unset settings, and for `multiswag tune`."""
