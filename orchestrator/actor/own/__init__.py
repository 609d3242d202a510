"""Members that the user trains: by `train.function`, or beforehand, as `model.posteriors`."""
