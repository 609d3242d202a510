"""What `model.start_from` takes from the first run's data, and how its rows keep their splits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from members.deploy.bounds import Later
from members.deploy.bundle import Preprocessing
from members.deploy.fingerprint import RowKeys
from members.errors import InputError
from members.likelihoods import Likelihood
from members.networks.tabular import Scaling
from orchestrator.data.splits import RowNumbers

# A row that was in several of these counts for the first. `EARLIER` rows trained an earlier run of
# a chain, and have been left out of its data since.
EARLIER = "earlier"
SPLITS = ("train", EARLIER, "validation", "test")
# Splits are compared by their positions there. A row that the first run lacked comes last.
_TRAIN, _EARLIER, _TEST = map(SPLITS.index, ("train", EARLIER, "test"))
_NEW = len(SPLITS)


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
        rows, now = _stacked(keys)
        was, earlier = self._splits_of(rows, notes)
        if groups is not None:
            was = pd.Series(was).groupby(groups).transform("min").to_numpy()
        free = [SPLITS.index(name) for name in ("train", *drawn)]
        is_free = np.isin(now, free)
        if (leaks := (was == _TRAIN) & ~is_free).any():
            raise InputError(
                f"model.start_from: the first run trained on {leaks.sum():,} row(s) that are now "
                f"given to the {SPLITS[now[leaks][0]]} split, or on their groups"
            )
        if (len(earlier) and not by_time) or not self.holds_out_new:
            was = np.where((was == _NEW) & is_free, _TRAIN, was)
        moves = (was == _TRAIN) | (np.isin(was, free) & is_free & (not by_time))
        wanted = np.where(moves, was, now)
        if "test" in keys and _TEST not in wanted:
            raise InputError("model.start_from: no row is left to test on; give data.test_source")
        numbers = {name: number for number, name in enumerate(SPLITS) if name in keys}
        parts = {
            name: {
                source: np.flatnonzero(wanted[now == at] == to) for source, at in numbers.items()
            }
            for name, to in numbers.items()
        }
        return Dealt(parts, earlier)

    def _splits_of(self, rows: RowKeys, notes: list[str]) -> tuple[RowNumbers, RowKeys]:
        """Return each row's split in the first run, and the trained rows that are now gone."""
        old, before = _stacked(self.rows)
        places = _matches(rows, old)
        is_absent = ~np.isin(np.arange(len(old)), places)
        absent, trained = is_absent[before == _TRAIN].sum(), len(self.rows["train"])
        if 2 * absent > trained:
            raise InputError(
                f"model.start_from: the data lacks {absent:,} of the first run's {trained:,} "
                "training rows. Give the old rows, with their values unchanged, and the new ones"
            )
        notes.append(f"Continuing with {(places < 0).sum():,} new row(s)")
        before[before == _EARLIER] = _TRAIN
        earlier = old[is_absent & (before == _TRAIN)]
        if len(earlier):
            notes.append(
                f"{len(earlier):,} row(s) that the members trained on are gone or changed. A new "
                "row may be one of those, or of its group, so none is drawn to validate or test"
            )
        return np.where(places < 0, _NEW, before[places]), earlier


def _stacked(keys: Mapping[str, RowKeys]) -> tuple[RowKeys, RowNumbers]:
    """Return the rows of all splits, and the position of each one's split in `SPLITS`."""
    each = {number: keys[name] for number, name in enumerate(SPLITS) if name in keys}
    return np.vstack(list(each.values())), np.repeat(list(each), list(map(len, each.values())))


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
