"""From a source of images to seeded splits held as uint8 arrays."""

from orchestrator.data.dataset import Dataset, load_dataset

__all__ = ["Dataset", "load_dataset"]
