"""From images, a table or the user's own datasets to seeded splits."""

from orchestrator.data.dataset import Dataset
from orchestrator.data.loading import load_dataset

__all__ = ["Dataset", "load_dataset"]
