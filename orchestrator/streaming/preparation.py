"""What preparing a table and preparing images share: the settings, the workers, and progress."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from orchestrator.data.rules import Rules
from orchestrator.progress import Display
from orchestrator.settings.sections import Data
from orchestrator.streaming.workers import R, T, Workers

# Unless the user sets their share, the validation and the test split each get about this many rows.
# The scores of every one are held in memory, and more would hardly narrow their intervals.
HELD_ROWS = 50_000
# A table's split is fitted to a sample, which must have some rows of each.
LEAST_FRACTION = 0.0005


class Preparation(NamedTuple):
    settings: Data
    seed: int
    rules: Rules
    workers: Workers
    display: Display

    def each(self, doing: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield the results of the workers in order, and show how far they are."""
        try:
            self.display.count(doing, 0, len(items), "parts")
            for done, result in enumerate(self.workers.map(work, items), 1):
                self.display.count(doing, done, len(items), "parts")
                yield result
        finally:
            self.display.drop_bar(doing)


def held_fractions(settings: Data, rows: float, given: Collection[str]) -> dict[str, float]:
    """Return lower values for the unset fractions that would hold out too many of the rows."""
    most = float(f"{max(HELD_ROWS / rows, LEAST_FRACTION):.2g}")
    drawn = [split for split in ("validation", "test") if split not in given]
    keys = (f"{split}_fraction" for split in drawn if not (split == "test" and settings.folds))
    unset = (key for key in keys if key not in settings.model_fields_set)
    return {key: most for key in unset if getattr(settings, key) > most}
