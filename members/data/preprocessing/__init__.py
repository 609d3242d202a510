"""From raw inputs to a network's: fitted with a run, and the same in its exported predictor."""
