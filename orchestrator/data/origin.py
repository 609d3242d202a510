"""What `model.start_from` takes from the first run's data, and how its rows keep their splits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.deploy.bounds import Later
from members.deploy.bundle import Preprocessing
from members.errors import InputError
from members.likelihoods import Likelihood
from members.networks.tabular import Scaling
from orchestrator.data.splits import RowNumbers

# A row that was in several of these counts for the first. `EARLIER` rows trained an earlier run of
# a chain, and have been left out of its data since.
EARLIER = "earlier"
SPLITS = ("train", EARLIER, "validation", "test")
# Shaped (rows, 2): a hash of each row's inputs, and one of its targets.
RowKeys = NDArray[np.int64]


class Dealt(NamedTuple):
    """`parts` has each split's rows by the split that had them. See `EARLIER` for `earlier`."""

    parts: dict[str, dict[str, RowNumbers]]
    earlier: RowKeys


@dataclass(frozen=True)
class Origin:
    """The first run's rows and encoding. `later` has its backtests, by their columns' names."""

    rows: Mapping[str, RowKeys]
    preprocessing: Preprocessing
    likelihood: Likelihood
    scaling: Scaling
    later: Mapping[str, Later]
    # The defaults of a run that continues it.
    settings: Mapping[str, Any]
    kind: str
    # The setting `model.hold_out_new`.
    holds_out_new: bool = True

    def classes_with(self, found: Sequence[str], notes: list[str]) -> list[str]:
        """Put new classes after the old ones, whose outputs then keep their places."""
        old = self.likelihood.classes
        if new := [name for name in found if name not in old]:
            notes.append(f"Taking in {len(new):,} new class(es): {', '.join(new):.200}")
        return [*old, *new]

    def with_old_scales(self, fresh: Any) -> Likelihood:
        """Return the likelihood that the members' outputs are in, given one for the new rows."""
        old: Any = self.likelihood
        if old.predictive.discrete:
            return fresh
        parts = []
        for at, name in enumerate(old.target_names or [self.settings["data.target"]]):
            before, now = old.of_target(at), fresh.of_target(at)
            if before.describe().get("nonnegative") and not now.describe().get("nonnegative"):
                raise InputError(
                    f"model.start_from: '{name}' is now negative in some rows, which the first "
                    "run's members cannot predict; train anew"
                )
            parts.append(replace(before, limits=now.limits))
        return replace(old, parts=parts) if old.target_names else parts[0]

    def dealt(
        self,
        keys: Mapping[str, RowKeys],
        drawn: Collection[str],
        notes: list[str],
        groups: RowNumbers | None = None,
        by_time: bool = False,
    ) -> Dealt:
        """Give old rows their old splits, and new rows that of their group or else as `keys` has.

        Only `drawn` splits exchange rows. `by_time`, the latest rows must be the held-out ones, so
        only rows that were trained on are moved.
        """
        sizes = {name: len(keys[name]) for name in SPLITS if name in keys}
        now = np.repeat([SPLITS.index(name) for name in sizes], list(sizes.values()))
        old = np.vstack([self.rows[name] for name in SPLITS])
        before = np.repeat(range(len(SPLITS)), [len(self.rows[name]) for name in SPLITS])
        places = _matches(np.vstack([keys[name] for name in sizes]), old)
        is_absent = ~np.isin(np.arange(len(old)), places)
        if 2 * (absent := int(is_absent[before == 0].sum())) > (trained := len(self.rows["train"])):
            raise InputError(
                f"model.start_from: the data lacks {absent:,} of the first run's {trained:,} "
                "training rows. Give the old rows, with their values unchanged, and the new ones"
            )
        notes.append(f"Continuing with {(places < 0).sum():,} new row(s)")
        earlier = old[is_absent & (before <= 1)]
        if len(earlier):
            notes.append(
                f"{len(earlier):,} row(s) that the members trained on are gone or changed. A new "
                "row may be one of those, or of its group, so none is drawn to validate or test"
            )
        was = np.where(places < 0, len(SPLITS), np.where(before == 1, 0, before)[places])
        if groups is not None:
            was = pd.Series(was).groupby(groups).transform("min").to_numpy()
        free = [SPLITS.index(name) for name in ("train", *drawn)]
        if (leaks := (was == 0) & ~np.isin(now, free)).any():
            raise InputError(
                f"model.start_from: the first run trained on {leaks.sum():,} row(s) that are now "
                f"given to the {SPLITS[now[leaks][0]]} split, or on their groups"
            )
        if (len(earlier) and not by_time) or not self.holds_out_new:
            was = np.where((was == len(SPLITS)) & np.isin(now, free), 0, was)
        moves = (was == 0) | (np.isin(was, free) & np.isin(now, free) & (not by_time))
        wanted = np.where(moves, was, now)
        parts = {
            name: {
                source: np.flatnonzero(wanted[now == SPLITS.index(source)] == SPLITS.index(name))
                for source in sizes
            }
            for name in sizes
        }
        if "test" in sizes and not (wanted == SPLITS.index("test")).any():
            raise InputError("model.start_from: no row is left to test on; give data.test_source")
        return Dealt(parts, earlier)


def _matches(new: RowKeys, old: RowKeys) -> RowNumbers:
    """Give each new row the position of an equal old one, or −1. No old row is matched twice.

    Rows match by their inputs and targets, and then, in case a label was corrected, by inputs.
    """
    places = np.full(len(new), -1)
    for columns in ([0, 1], [0]):
        ours, theirs = np.flatnonzero(places < 0), np.setdiff1d(np.arange(len(old)), places)
        frames = pd.DataFrame(new[ours][:, columns]), pd.DataFrame(old[theirs][:, columns])
        wanted, offered = (
            pd.MultiIndex.from_frame(one.assign(copy=one.groupby(columns).cumcount()))
            for one in frames
        )
        places[ours] = np.append(theirs, -1)[offered.get_indexer(wanted)]
    return places


def keys_of(inputs: pd.DataFrame, targets: NDArray[Any]) -> RowKeys:
    """Hash rows. Numbers count as float32, so that a file may be saved again in another way."""
    frames = inputs, pd.DataFrame(targets.astype(np.float64))
    with np.errstate(over="ignore"):
        rounded = [
            one.astype(dict.fromkeys(one.select_dtypes("float"), "float32")) for one in frames
        ]
    hashes = [pd.util.hash_pandas_object(one, index=False).to_numpy() for one in rounded]
    return np.column_stack(hashes).view(np.int64)
