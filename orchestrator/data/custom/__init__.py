"""Load the `Dataset`s that a function of the user's returns."""
