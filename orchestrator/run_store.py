"""A run's folder: beside its members, their predictions and the table of results."""

from pathlib import Path
from typing import Any

import pandas as pd

from members import Prediction, files
from members.errors import InputError
from members.files import write_whole
from orchestrator.methods import METHODS
from orchestrator.settings import Experiment
from orchestrator.store import Folder


class RunFolder(Folder):
    KIND = "run"
    MAY_CHANGE = (*Folder.MAY_CHANGE, "evaluate.", "tune.")

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.results = self.path / "results.csv"

    def has_prediction(self, method: str, member: int) -> bool:
        """Whether a prediction is stored that rests on the present posterior and settings."""
        basis = self._basis(method, member)
        try:
            return files.read(self._prediction(method, member), "prediction")[1]["basis"] == basis
        except (FileNotFoundError, InputError):  # A damaged one can be computed again.
            return False

    def write_prediction(self, method: str, member: int, prediction: Prediction) -> None:
        tensors = {"log_mean": prediction.log_mean, "aleatoric": prediction.aleatoric}
        facts = {"draws": prediction.draws, "basis": self._basis(method, member)}
        content = files.encode("prediction", {"test": tensors}, facts)
        write_whole(self._prediction(method, member), content)

    def read_prediction(self, method: str, member: int) -> Prediction:
        groups, facts = files.read(self._prediction(method, member), "prediction")
        return Prediction(**groups["test"], draws=facts["draws"])

    def write_results(self, results: pd.DataFrame) -> None:
        write_whole(self.results, results.to_csv(index=False, float_format="%.8g").encode())
        self._save(self.record | {"evaluated": self.record["experiment"]})

    def read_results(self) -> tuple[pd.DataFrame, Experiment]:
        """The scores, and the experiment as it stood when they were made."""
        if self.record["evaluated"] is None or not self.results.exists():
            raise InputError(f"{self.path} has no results yet: run `multiswag evaluate` on it")
        return pd.read_csv(self.results), Experiment(**self.record["evaluated"])

    def _basis(self, method: str, member: int) -> dict[str, Any]:
        settings = self.record["experiment"]
        header = files.read_header(self.phase_path(member, METHODS[method].tail), "posterior")
        basis = settings["evaluate"] | {"posterior": header["checksum"]}
        if METHODS[method].sampled:
            return basis | {"scale": settings["swag"]["scale"]}
        return basis | {"samples": 1}

    def _prediction(self, method: str, member: int) -> Path:
        return self._member(member) / "predictions" / f"{method}.safetensors"
