"""Settings that keep a run small, for tests of what is made of its results."""

from tests.orchestrator import cases

# Given these, a run trains SWAG at one rate and scores it at one scale.
NO_CHOICE = {"swag.lr": 0.005, "swag.scale": 0.1}
ONE_NETWORK = {"ensemble.members": 1, "ensemble.methods": ["deep_ensemble"]}


def on_table(root, table=None, **data):
    """A quick experiment on a table, with the default network."""
    return cases.on_table(root, table, **data).override({"model.name": "tabular"})
