"""Compute members' predictions and loss surfaces."""
