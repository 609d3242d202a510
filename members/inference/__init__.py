"""Bayesian model averaging over draws of the weights."""
