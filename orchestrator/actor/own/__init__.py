"""Members that the user trains: by `train.function`, or beforehand, as `model.posteriors`.

Such a member stores each of its posteriors as a phase's result. The phase `OWN` is stored last, and
lists the others.
"""
