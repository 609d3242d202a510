"""Settings that keep a run small, for tests of what is made of its results."""

# Given these, a run trains SWAG at one rate and scores it at one scale.
NO_CHOICE = {"swag.lr": 0.005, "swag.scale": 0.1}
ONE_NETWORK = {"ensemble.members": 1, "ensemble.methods": ["deep_ensemble"]}
