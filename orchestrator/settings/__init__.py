"""What an experiment is, how it is read, and how it is written."""

from orchestrator.settings.experiment import Experiment

__all__ = ["Experiment"]
