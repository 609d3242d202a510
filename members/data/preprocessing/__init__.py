"""Convert raw inputs to a network's inputs, alike in a run and in its exported predictor."""
