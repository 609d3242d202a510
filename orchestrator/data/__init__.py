"""Load images, a table or user-defined datasets, and split them by a seed."""

from orchestrator.data.dataset import Dataset
from orchestrator.data.loading import load_dataset

__all__ = ["Dataset", "load_dataset"]
