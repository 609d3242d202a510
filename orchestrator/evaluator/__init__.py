"""The evaluator: it cuts predictions into shards, computes them, and merges them."""
