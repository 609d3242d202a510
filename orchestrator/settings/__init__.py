"""Define, validate, read and write an experiment's settings."""

from orchestrator.settings.experiment import Experiment

__all__ = ["Experiment"]
