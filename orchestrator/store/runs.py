"""A run's folder: beside its members, their predictions and the table of results."""

from dataclasses import fields
from typing import Any

import pandas as pd

from members import Prediction, RegressionPrediction, files
from members.averaging import Predictive
from members.errors import InputError
from orchestrator.methods import METHODS
from orchestrator.places import Address, Place
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder, replaceable


class RunFolder(Folder):
    KIND = "run"
    MAY_CHANGE = (*Folder.MAY_CHANGE, "evaluate.", "tune.")

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.results = self.path / "results.csv"
        self.damaged: list[Place] = []

    def has_prediction(self, method: str, member: int) -> bool:
        """Whether a prediction is stored that rests on the present posterior and settings.

        A damaged one counts as absent, since it can be computed again, and joins `damaged`.
        """
        basis, path = self.basis(method, member), self.prediction_path(method, member)
        try:
            return files.read(path, "prediction")[1]["basis"] == basis
        except FileNotFoundError:
            return False
        except InputError:
            self.damaged.append(path)
            return False

    def write_prediction(self, method: str, member: int, prediction: Predictive) -> None:
        values = {field.name: getattr(prediction, field.name) for field in fields(prediction)}
        tensors = {name: value for name, value in values.items() if name != "draws"}
        facts = {"draws": prediction.draws, "basis": self.basis(method, member)}
        content = files.encode("prediction", {"test": tensors}, facts)
        self.write(self.prediction_path(method, member), content)

    def read_prediction(self, method: str, member: int) -> Predictive:
        groups, facts = files.read(self.prediction_path(method, member), "prediction")
        if "means" in groups["test"]:
            return RegressionPrediction(**groups["test"])
        return Prediction(**groups["test"], draws=facts["draws"])

    def write_results(self, results: pd.DataFrame, left_out: dict[int, str]) -> None:
        """`left_out` gives the reason for each member that the results do not rest on."""
        reasons = {str(member): left_out[member] for member in sorted(left_out)}
        evaluated = self.record["experiment"]
        self._write_table(self.results, results, evaluated=evaluated, left_out=reasons)

    def read_results(self) -> tuple[pd.DataFrame, Experiment]:
        """The scores, and the experiment as it stood when they were made."""
        if self.record["evaluated"] is None or not self.results.exists():
            raise InputError(f"{self.path} has no results yet: run `multiswag evaluate` on it")
        results = self._read_table(self.results, "multiswag evaluate")
        return results, Experiment(**self.record["evaluated"])

    @property
    def left_out(self) -> list[str]:
        return list(self.record.get("left_out", {}).values())

    def basis(self, method: str, member: int) -> dict[str, Any]:
        settings = self.record["experiment"]
        with replaceable():
            header = files.read_header(self.phase_path(member, METHODS[method].tail), "posterior")
        basis = settings["evaluate"] | {"posterior": header["checksum"]}
        if METHODS[method].sampled:
            return basis | {"scale": settings["swag"]["scale"]}
        return basis | {"samples": 1}

    def prediction_path(self, method: str, member: int) -> Place:
        return self._member(member) / "predictions" / f"{method}.safetensors"
