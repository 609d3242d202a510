"""Exported predictors: their folder, and predicting with them."""
