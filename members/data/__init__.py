"""Turn inputs into batches."""
