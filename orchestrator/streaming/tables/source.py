"""A table as data that can be streamed: the files of `data.source` and of `data.test_source`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from members.errors import InputError
from members.usercode import held
from orchestrator.data import Dataset
from orchestrator.data.file_kinds import EXCEL
from orchestrator.data.tables.loading import load_table
from orchestrator.data.tables.splitting import check_test_rows
from orchestrator.locations import Location, check_whole, locate
from orchestrator.settings import Experiment
from orchestrator.streaming.cache import Prepared, ShardWriter, Stored
from orchestrator.streaming.files import Files, can_list
from orchestrator.streaming.preparation import Preparation
from orchestrator.streaming.site import Site
from orchestrator.streaming.tables.dataset import StreamedTable
from orchestrator.streaming.tables.pieces import TableFiles
from orchestrator.streaming.tables.preparing import TablePreparation
from orchestrator.streaming.tables.sampling import sample_of


@dataclass(frozen=True)
class TableSource:
    """`tables` has the files by their key in `[data]`. Only this class reads `many_files`."""

    tables: dict[str, TableFiles]
    many_files: bool

    @classmethod
    def of(cls, experiment: Experiment, site: Site) -> Self | None:
        """Return None for a table that can only be loaded into memory."""
        settings, is_copy = experiment.data, held.is_ray_dataset(experiment.data.source)
        keys = ["source"] * (not is_copy) + ["test_source"] * bool(settings.test_source)
        found = {key: _place(f"data.{key}", getattr(settings, key)) for key in keys}
        places = {key: place for key, place in found.items() if place}
        if settings.test_rows or len(places) < len(keys):
            if is_copy:
                raise InputError(
                    "data.source: a ray.data.Dataset goes without data.test_rows, and with a "
                    "data.test_source only if that is files which exist"
                )
            return None
        tables = {key: TableFiles.at(f"data.{key}", place) for key, place in places.items()}
        many_files = any(places[key].is_dir() and one.is_text for key, one in tables.items())
        if is_copy:
            copy = site.copy_of_dataset(experiment)
            tables = {"source": TableFiles("data.source", "its rows", copy, [])} | tables
            places["source"] = copy.root
        if not all(one.files.stamps for one in tables.values()):
            return None
        check_test_rows(settings, places["source"], places.get("test_source"))
        is_workbook = next(iter(tables["source"].files.stamps)).lower().endswith(EXCEL)
        return None if is_workbook else cls(tables, many_files or is_copy)

    @property
    def digest(self) -> str:
        return Files(Path(), {key: one.files.digest for key, one in self.tables.items()}).digest

    @property
    def is_large(self) -> bool:
        return self.tables["source"].is_large

    def small(self, job: Preparation, test: bool) -> Dataset | None:
        if not self.many_files:
            return None
        cells = {key: sample_of(one, job, whole=True).cells for key, one in self.tables.items()}
        return load_table(cells, job.settings, job.seed, test, job.rules)

    def prepare(self, job: Preparation, write: ShardWriter) -> Prepared:
        return TablePreparation(self.tables, job, write).prepared()

    def dataset(self, stored: Stored, job: Preparation, test: bool) -> Dataset:
        return StreamedTable.of(stored, test)


def _place(key: str, address: str) -> Location | None:
    check_whole(key, address)
    return place if not held.is_held(address) and can_list(place := locate(address)) else None
