"""Train members, and choose the weights that they start from."""
