"""Export a run as a predictor, and predict or serve with one."""
