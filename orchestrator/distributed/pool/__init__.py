"""Run training, evaluation and prediction on Ray workers."""
