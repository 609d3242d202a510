"""Give each row of a large table its split, without a look at the other rows.

A row has a position: its time, a random number for its group, or a random number of its own. The
sample is split as a small table would be, and each row follows the sampled row before it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.seeds import derive_seed
from orchestrator.data.splits import Keys, RowNumbers, choose_rows
from orchestrator.data.tables.outliers import Floats
from orchestrator.data.tables.rows import Clock, TableRows
from orchestrator.data.tables.splitting import Picked
from orchestrator.settings.sections import Data
from orchestrator.streaming.tables.pieces import LUCK, POSITION

# The sample must have this many training rows, however few `data.train_examples` are.
LEAST_FITTED = 1000


def group_numbers(groups: pd.Series | None, seed: int) -> RowNumbers | None:
    """Give each row a random number of 63 bits that only its group's name decides."""
    if groups is None:
        return None
    codes, names = pd.factorize(groups)
    return np.array([derive_seed(seed, "group", name) for name in names], np.int64)[codes]


@dataclass(frozen=True)
class Splitter:
    """Positions from each of `starts` on belong to that one of `splits`, or to none if it is "".

    If there are both groups and times, `ranks` orders the groups by their earliest time. A split
    keeps only the rows whose luck is at most its entry in `kept`, if it has one.
    """

    seed: int
    clock: Clock
    ranks: pd.Series | None
    starts: Floats = field(default_factory=lambda: np.empty(0))
    splits: NDArray[np.str_] = field(default_factory=lambda: np.empty(0, str))
    kept: Mapping[str, float] = field(default_factory=dict)

    def positions(self, part: TableRows, draws: pd.DataFrame) -> Floats:
        """`draws` has the random numbers of the part's rows, and perhaps of others."""
        groups, times = part.groups(), part.times(self.clock)
        if groups is not None and self.ranks is not None:
            return self.ranks.reindex(pd.Index(groups), fill_value=0).to_numpy(np.float64)
        if (numbers := group_numbers(groups, self.seed)) is not None:
            return numbers / 2.0**63
        return draws.loc[part.rows.index, POSITION].to_numpy() if times is None else times

    def picked(self, pools: Mapping[str, TableRows], draws: Mapping[str, pd.DataFrame]) -> Picked:
        """Choose each split's rows, in a random order. `draws` has those of each pool."""
        picked: Picked = {}
        for name, pool in pools.items():
            luck = draws[name].loc[pool.rows.index, LUCK].to_numpy()
            splits, names = np.full(len(luck), name), [name]
            if name == "train":
                after = self.starts.searchsorted(self.positions(pool, draws[name]), "right")
                splits, names = self.splits[(after - 1).clip(0)], self.splits.tolist()
            order = luck.argsort(kind="stable")
            for split in filter(None, dict.fromkeys(names)):
                is_kept = (splits == split) & (luck <= self.kept.get(split, 1))
                picked[split] = name, order[is_kept[order]]
        return picked

    def fitted(
        self, pool: TableRows, draws: pd.DataFrame, share: float, given: set[str], settings: Data
    ) -> Self:
        """Split the training pool of a sample of that `share`. The user has `given` some splits."""
        positions, wanted = self.positions(pool, draws), settings.train_examples
        sampled = wanted and max(math.ceil(wanted * share), LEAST_FITTED if share < 1 else 0)
        scaled = settings.model_copy(update={"train_examples": sampled, "test_examples": None})
        keys = Keys(np.zeros(len(positions), np.int64), None, positions)
        pools = dict.fromkeys({"train", *given}, keys)
        splits = np.full(len(positions), "", "U10")
        for split, (name, rows) in choose_rows(pools, scaled, 0, True, "test" in given, 0).items():
            if name == "train":
                splits[rows] = split
        # `data.train_examples` may end inside a group, which is then kept whole.
        by_position = pd.Series(splits).groupby(positions).max()
        changes = by_position[by_position != by_position.shift()]
        return replace(self, starts=changes.index.to_numpy(), splits=changes.to_numpy(str))

    def keeping(self, split: str, rows: int, luck: Floats, share: float) -> Self:
        """Keep about that many rows of a split, whose `luck` in a sample of that share is given."""
        most = np.sort(luck)[rows - 1] if rows <= len(luck) else share * rows / max(len(luck), 1)
        return replace(self, kept={**self.kept, split: float(most)})
