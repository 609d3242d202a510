"""How much a plan writes to its folder, and whether the disk has room for that."""

import shutil
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePath

from members.errors import InputError
from members.evaluation.resampling import ensemble_subsets
from members.likelihoods.summaries import CURVE_POINTS
from members.nn.models import buffers_of, size_of
from members.posteriors.base import BASE_FILE
from members.posteriors.swag import summary_bytes
from orchestrator.data import Dataset
from orchestrator.locations import Location
from orchestrator.methods import METHODS, PHASES, PRETRAIN, SWAG, method_named
from orchestrator.planning.plan import Plan
from orchestrator.store.folder import Folder
from orchestrator.store.summaries import TEMPERED_SUBSETS, stored_bytes

# A prediction of quantities keeps every draw, in about this many bytes for each output.
MIXTURE_BYTES = 5
# The numbers for each row in a `LabelSummary`, in a `Summary`, and for a conformal set.
LABEL_NUMBERS, SUMMARY_NUMBERS, SET_NUMBERS = 6, 7, 1.25


class DiskUse:
    """The bytes of a plan's files. What the user's own training returns is not known, and is 0."""

    def __init__(self, plan: Plan, data: Dataset) -> None:
        self._plan, self._data = plan, data

    @property
    def base(self) -> int:
        """The frozen weights, which are stored once."""
        return self._sizes["frozen"]

    def results(self, name: str, members: Collection[int]) -> int:
        """Those members' results of a phase. The first member's SWAG also has its last weights."""
        has_last = name == SWAG and name in self._plan.ranks and 0 in members
        return len(members) * self.phase(name) + has_last * self._sizes["trained"] if members else 0

    def phase(self, name: str) -> int:
        """One member's result of that phase."""
        plan, sizes = self._plan, self._sizes
        if plan.experiment.own_training:
            return 0
        if name == PRETRAIN:  # A checkpoint also has the optimiser's state.
            train = plan.experiment.train
            state = bool(train.momentum) if train.optimizer == "sgd" else 2
            return sizes["buffers"] + (1 + state) * sizes["trained"]
        varying = sizes["sampled" if name == SWAG else "trained"]
        columns = plan.ranks[name] + 1 if name in plan.ranks else PHASES[name].fits_variance
        return sizes["buffers"] + sizes["trained"] + columns * varying

    def prediction(self, name: str) -> int:
        """One member's stored prediction under that name."""
        plan, data = self._plan, self._data
        rows = sum(data.target_count(one.split("test")) for one in plan.scored_on(name))
        draws, outputs = plan.draws(name), plan.network.outputs
        if plan.summarises:
            return self._summaries(name, rows)
        if data.likelihood.classes:  # The draws are averaged, and only their likelihoods are kept.
            return 4 * rows * (outputs * (1 + (draws > 1)) + 1 + draws)
        return rows * draws * (MIXTURE_BYTES * outputs + 4)

    def _summaries(self, name: str, rows: int) -> int:
        """One member's share of both passes."""
        plan, validated = self._plan, self._data.target_count("validation")
        count, methods = plan.experiment.ensemble.members, plan.experiment.ensemble.methods
        # The first members together, and each alone, are scored.
        scored, curves = (2 * count - 1) * SUMMARY_NUMBERS + SET_NUMBERS, 1
        has_own_temperature = any(METHODS[one].tempers == name for one in methods)
        scored *= 1 + has_own_temperature
        if validated and (has_own_temperature or name == "deep_ensemble"):
            groups = ensemble_subsets(count, TEMPERED_SUBSETS).values()
            others = sum(map(len, groups)) - has_own_temperature * (2 * count - 1)
            scored, curves = scored + LABEL_NUMBERS * others, count
        mixes = (rows * scored + validated * curves * (LABEL_NUMBERS + len(CURVE_POINTS))) / count
        return int(4 * (mixes + (rows + validated) * plan.draws(name)))

    def unwritten(self, folder: Folder | None = None, rates: int = 1) -> int:
        """Count what the folder still lacks, if each member trains SWAG at that many `rates`."""
        plan, members = self._plan, self._plan.experiment.ensemble.members
        scored = [name for name in plan.scored if method_named(name).phase.name in plan.recipes]
        files = map(PurePath, folder.member_files() if folder else ())
        stored = [one for one in files if one.suffix == ".safetensors"]
        phases = Counter(one.stem.partition("-")[0] for one in stored if len(one.parts) == 3)
        predictions = Counter(one.stem for one in stored if one.parent.name == "predictions")
        missing = {n: members * (rates if n == SWAG else 1) - phases[n] for n in plan.recipes}
        if later := [count for name, count in missing.items() if name != PRETRAIN]:
            # A member that has its later phases does without a pretraining that was deleted.
            missing[PRETRAIN] = min(missing.get(PRETRAIN, 0), max(later))
        has_base = not plan.frozen or (folder and (folder.path / BASE_FILE).exists())
        predicted = sum(max(members - predictions[n], 0) * self.prediction(n) for n in scored)
        if plan.summarises:
            predicted = members * sum(map(self.prediction, scored))
            predicted = max(predicted - (stored_bytes(folder) if folder else 0), 0)
        results = sum(self.results(n, range(members - missing[n], members)) for n in missing)
        return (0 if has_base else self.base) + results + predicted

    def check(self, folder: Folder, rates: int = 1) -> None:
        """Refuse the plan if what it has still to write cannot fit."""
        plan, free = self._plan, free_bytes(folder.path)
        # This bound spares building the network. No phase stores more than its training holds.
        weights = (len(plan.recipes) + rates) * plan.member_bytes
        most = plan.experiment.ensemble.members * (weights + sum(map(self.prediction, plan.scored)))
        if free is not None and most > free:
            check_room(folder.path, self.unwritten(folder, rates))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        plan, model = self._plan, self._plan.new_network()
        trained = summary_bytes(model, (), 0, plan.frozen)
        return {
            "trained": trained,
            "frozen": summary_bytes(model, (), 0) - trained,
            "sampled": summary_bytes(model, plan.sampled, 0, plan.frozen) - trained,
            "buffers": size_of(buffers_of(model)),
        }


def free_bytes(folder: Location) -> int | None:
    """Return the room on the disk of a folder, which need not exist. An object store has None."""
    if not isinstance(folder, Path):
        return None
    usage = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists()))
    return usage.free if usage.total else None  # Some network mounts report no size.


def check_room(folder: Location, needed: int) -> None:
    if (free := free_bytes(folder)) is not None and needed > free:
        raise InputError(
            f"{folder} needs {size_text(needed)} more, and its disk has {size_text(free)} free: "
            "give an --out on another disk, free some with `multiswag clean`, or lower "
            "ensemble.members or swag.rank"
        )


def size_text(size: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"
