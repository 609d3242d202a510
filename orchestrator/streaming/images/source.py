"""Images as data that can be streamed."""

from dataclasses import dataclass
from typing import Self

from members.data.preprocessing.images import ImageFormat
from orchestrator.data import Dataset
from orchestrator.locations import locate
from orchestrator.settings.experiment import DATA_SETS
from orchestrator.streaming.cache import Prepared, ShardWriter, Stored
from orchestrator.streaming.files import can_list
from orchestrator.streaming.images.dataset import StreamedImages
from orchestrator.streaming.images.files import ImageFiles
from orchestrator.streaming.images.preparing import prepare_images
from orchestrator.streaming.preparation import Preparation


@dataclass(frozen=True)
class ImageSource:
    """`published` is the preprocessing of a pretrained network."""

    images: ImageFiles
    published: ImageFormat | None

    @classmethod
    def of(cls, address: str, published: ImageFormat | None) -> Self | None:
        """Return None for images that can only be loaded into memory."""
        if address in DATA_SETS or not can_list(place := locate(address)):
            return None
        return cls(images, published) if (images := ImageFiles.at(place)).files.stamps else None

    @property
    def digest(self) -> str:
        return self.images.files.digest

    @property
    def is_large(self) -> bool:
        return self.images.is_large

    def small(self, job: Preparation, test: bool) -> Dataset | None:
        return None

    def prepare(self, job: Preparation, write: ShardWriter) -> Prepared:
        return prepare_images(self.images, self.published, job, write)

    def dataset(self, stored: Stored, job: Preparation, test: bool) -> Dataset:
        data = StreamedImages.of(stored, test, job.settings, self.published is not None)
        return data if job.rules.stream_by_size else data.hashed_as_in_memory()
