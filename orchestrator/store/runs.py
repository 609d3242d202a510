"""A run's folder, which adds predictions, results and the analysis to the members' files."""

import json
import zlib
from dataclasses import fields
from functools import reduce
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd
from torch import Tensor

from members import files
from members.errors import DamagedError, InputError
from members.evaluation.calibration.cross_fitting import RowScores
from members.files import Groups, Tensors
from members.likelihoods import LIKELIHOODS, Predictive
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from orchestrator import locations
from orchestrator.locations import Address, Location
from orchestrator.methods import SWAG, method_named
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import settings_of
from orchestrator.stages import Stage
from orchestrator.store.choices import CHOICE_FILE, StoredChoice, gaps_for
from orchestrator.store.folder import Folder
from orchestrator.store.migrations.analysis import analysis_of_results, upgrade_analysis
from orchestrator.store.phases import with_retrain_advice

# The contents of analysis.json, which has these keys:
# - `differences`: the paired gap between each two methods.
# - `by_size`, `by_draws`, `sweep`: scores against members, draws and branchout.
# - `choice`, `chosen`: the method and the settings that validation rows chose.
# - `mistakes`, `single`, `one_member`, `yardstick`: confident mistakes, a single network's scores,
#   the gain of several members, and the ensemble behind the deep-ensemble equivalent.
# - `health`, `unlearned`: the findings, and the methods that learned nothing.
# - `methods`: each method's calibration curves, scores by class and tests on later dates.
# - `targets`, `target_names`: a digest of the test targets, and their names.
# - `members`, `training`, `examples`, `surfaces`: what those parts of the report show.
Analysis = dict[str, Any]
# The name of the deep-ensemble equivalent among the metrics in `results.csv`.
EQUIVALENT = "deep_ensemble_equivalent"


class Scored(NamedTuple):
    """A member's prediction, its draws' log likelihoods by row (`each`) and their weights."""

    prediction: Predictive
    each: Tensor
    shares: Tensor


class Losses(NamedTuple):
    """Each method's NLL for each clean test target, and the number of targets in each item."""

    nll: Tensors
    sizes: Tensor
    sample: WeightsAndGroups = PLAIN


class RunFolder(Folder):
    KIND = "run"
    MAY_CHANGE = Folder.MAY_CHANGE | settings_of(Stage.DRAWS, Stage.TRIALS)

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.results = self.path / "results.csv"
        self.breakdown = self.path / "breakdown.csv"
        self.damaged: list[Location] = []
        self._analysis = self.path / "analysis.json"
        self._losses = self.path / "losses.safetensors"

    def has_prediction(self, name: str, member: int) -> bool:
        """Return whether a prediction is stored for the current posterior and settings.

        A damaged one counts as absent, since it can be computed again, and is added to `damaged`.
        """
        path, basis = self.prediction_path(name, member), self.basis(name, member)
        return self.current(path, "prediction", basis) is not None

    def write_scored(self, name: str, member: int, scored: Scored) -> None:
        prediction = scored.prediction
        groups = {
            "test": tensors_of(prediction),
            "draws": {"each": scored.each, "shares": scored.shares},
        }
        metadata = {"draws": prediction.draws, "basis": self.basis(name, member)}
        self.write(self.prediction_path(name, member), files.encode("prediction", groups, metadata))

    def read_scored(self, name: str, member: int) -> Scored:
        groups, metadata = files.read(self.prediction_path(name, member), "prediction")
        prediction = LIKELIHOODS[self.task].predictive.from_stored(
            groups["test"], metadata["draws"]
        )
        return Scored(prediction, **groups["draws"])

    def write_refit(
        self, refit: str, name: str, basis: dict[str, Any], prediction: Predictive | None
    ) -> None:
        groups = {"held": tensors_of(prediction)} if prediction else {}
        metadata = {"draws": prediction.draws if prediction else 0, "basis": basis}
        self.write(self._refit_path(refit, name), files.encode("refit", groups, metadata))

    def read_refit(self, refit: str, name: str, basis: dict[str, Any]) -> Predictive | None:
        """Raise KeyError unless it is stored with that basis. A diverged refit gives None."""
        if not (found := self.current(self._refit_path(refit, name), "refit", basis)):
            raise KeyError(refit)
        kind, draws = LIKELIHOODS[self.task].predictive, found[1]["draws"]
        return kind.from_stored(found[0]["held"], draws) if draws else None

    def _refit_path(self, refit: str, name: str) -> Location:
        return self.path / "refits" / f"{refit}-{name}.safetensors"

    def write_choice(self, chosen: dict[str, Any], choice: StoredChoice) -> None:
        """Record the settings that validation rows chose. They hold for the rest of the run."""
        gaps = {"of_draws": choice.of_draws, "of_means": choice.of_means}
        groups = {name: scores._asdict() for name, scores in gaps.items() if scores}
        self.write(self.path / CHOICE_FILE, files.encode("choice", groups, {"tried": choice.tried}))
        by_data = sorted({*self.record["by_data"], *chosen})
        self.record_settings(chosen, chosen=chosen, to_choose=[], by_data=by_data)

    def read_choice(self) -> StoredChoice:
        """A run that chose nothing has an empty one."""
        if not self.record.get("chosen"):
            return StoredChoice([])
        try:
            groups, metadata = files.read(self.path / CHOICE_FILE, "choice")
        except FileNotFoundError:
            raise DamagedError(
                f"{self.path / CHOICE_FILE} is missing: restore it, or run this folder's "
                "experiment.toml with another --out and this folder in `reuse`"
            ) from None
        return StoredChoice(metadata["tried"], **{n: RowScores(**one) for n, one in groups.items()})

    def optimism(self, name: str, targets: int) -> RowScores | None:
        """Return what to add to a method's validation scores, since those rows chose its settings.

        It sums the gaps of the run's own choice and of a search that the run is a winner of. A gap
        is left out unless it has one value for each of the run's validation `targets`.
        """
        method, own = method_named(name), None
        if method.phase.name == SWAG:
            choice = self.read_choice()
            own = choice.of_draws if method.is_random else choice.of_means
        # If the search did not score this temperature or later branchout, the plain method serves.
        gaps, names = gaps_for(self, self), (name, method.stored_as.partition("@")[0])
        searched = next((gap.scores for one in names for gap in gaps if gap.method == one), None)
        fitting = [gap for gap in (own, searched) if gap and len(gap.nll) == targets]
        return reduce(RowScores.plus, fitting) if fitting else None

    def write_surface(self, name: str, member: int, losses: Tensor, plane: dict[str, Any]) -> None:
        metadata = {"plane": plane, "basis": self._surface_basis(member)}
        content = files.encode("surface", {"surface": {"losses": losses}}, metadata)
        self.write(self._surface_path(name), content)

    def read_surface(self, name: str, member: int) -> tuple[Tensor, dict[str, Any]] | None:
        """Return the losses and the plane, if they are for the current posterior and settings."""
        found = self.current(self._surface_path(name), "surface", self._surface_basis(member))
        return found and (found[0]["surface"]["losses"], found[1]["plane"])

    def write_analysis(self, analysis: Analysis, losses: Losses) -> None:
        """Store the analysis. The run counts as evaluated only after `write_results`."""
        content = json.dumps(analysis, allow_nan=False, separators=(",", ":")).encode()
        checksum = zlib.crc32(content)
        self._save(self.record | {"evaluated": None, "analysis_checksum": checksum})
        self.write(self._analysis, content)
        sample = {name: one for name, one in vars(losses.sample).items() if one is not None}
        groups = {"nll": losses.nll, "items": {"sizes": losses.sizes} | sample}
        self.write(self._losses, files.encode("losses", groups, {"analysis": checksum}))

    def read_analysis(self) -> Analysis:
        settings = Experiment(**(self.record["evaluated"] or self.record["experiment"]))
        if "analysis_checksum" not in self.record:
            return upgrade_analysis(analysis_of_results(self.read_results()[0]), settings)
        content = locations.read(self._analysis) if self._analysis.exists() else b""
        if zlib.crc32(content.strip()) != self.record["analysis_checksum"]:
            raise DamagedError(
                f"{self._analysis} is missing or damaged: `multiswag evaluate` writes it again"
            )
        return upgrade_analysis(json.loads(content), settings)

    def read_losses(self) -> Losses | None:
        """Return the losses, or None if they are absent, as in a download without weights."""
        if not self._losses.exists():
            return None
        groups, metadata = files.read(self._losses, "losses")
        if metadata["analysis"] != self.record.get("analysis_checksum"):
            return None
        sizes = groups["items"].pop("sizes")
        return Losses(groups["nll"], sizes, WeightsAndGroups(**groups["items"]))

    def write_results(self, results: pd.DataFrame, left_out: dict[int, str]) -> None:
        """Store the results. `left_out` says why each excluded member was excluded."""
        reasons = {str(member): left_out[member] for member in sorted(left_out)}
        evaluated = self.record["experiment"]
        self._write_table(self.results, results, evaluated=evaluated, left_out=reasons)

    def read_results(self) -> tuple[pd.DataFrame, Experiment]:
        """Return the scores, and the experiment's settings at the time they were computed."""
        if self.record["evaluated"] is None or not self.results.exists():
            raise InputError(f"{self.path} has no results yet: run `multiswag evaluate` on it")
        results = self._read_table(self.results, "multiswag evaluate")
        return results, Experiment(**self.record["evaluated"])

    @property
    def left_out(self) -> list[str]:
        return list(self.record.get("left_out", {}).values())

    def basis(self, name: str, member: int) -> dict[str, Any]:
        """Return everything that a prediction depends on, to detect when it is out of date."""
        settings, method, basis = self.record["experiment"], method_named(name), {}
        for key in sorted(settings_of(Stage.DRAWS, Stage.PREDICTIONS)):
            section, setting = key.split(".")
            basis[setting] = settings[section].get(setting)
        basis["posterior"] = self.checksum(member, method.phase.name)
        basis["extras"] = self.record["data"].get("extras", {})
        if self.record.get("rescored"):  # Its held-out rows have changed.
            basis["rescored"] = True
        if not basis["window"] or method.phase.name != SWAG:
            del basis["window"]
        if not method.uses_scale:
            del basis["scale"]
        return basis if method.is_random else basis | {"samples": 1}

    def prediction_path(self, name: str, member: int) -> Location:
        return self._member(member) / "predictions" / f"{file_name_of(name)}.safetensors"

    def _surface_path(self, name: str) -> Location:
        return self.path / "surfaces" / f"{name}.safetensors"

    def _surface_basis(self, member: int) -> dict[str, Any]:
        settings = self.record["experiment"]
        basis = {key: settings["evaluate"].get(key) for key in ("surface_points", "bn_examples")}
        basis |= {"rescored": True} if self.record.get("rescored") else {}
        return basis | {
            "posterior": self.checksum(member, SWAG),
            "scale": settings["swag"].get("scale"),
        }

    def checksum(self, member: int, phase: str) -> int:
        with with_retrain_advice():
            return files.read_header(self.phase_path(member, phase), "posterior")["checksum"]

    def current(
        self, path: Location, kind: str, basis: dict[str, Any]
    ) -> tuple[Groups, dict[str, Any]] | None:
        """Read a file, unless it is absent, damaged, or was stored with another basis."""
        try:
            groups, metadata = files.read(path, kind)
        except FileNotFoundError:
            return None
        except InputError:
            self.damaged.append(path)
            return None
        return (groups, metadata) if metadata["basis"] == basis else None


def file_name_of(method: str) -> str:
    return quote(method, safe="@")


def tensors_of(prediction: Any) -> Tensors:
    values = {field.name: getattr(prediction, field.name) for field in fields(prediction)}
    return {key: value for key, value in values.items() if isinstance(value, Tensor)}
