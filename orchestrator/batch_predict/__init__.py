"""`multiswag predict` without Ray: reading inputs a chunk at a time, and writing their rows."""
