"""Count the predicted rows that the user should be told about."""

from collections import Counter
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from members.deploy.bundle import Bundle
from members.deploy.drift import Tally, note_of


class Totals(BaseModel):
    """`outside` counts each value of `outside_training`, and `below` is the drift test's tally."""

    rows: int = 0
    abstained: int = 0
    unbounded: int = 0
    uncalibrated: int = 0
    outside: Counter[str] = Counter()
    below: list[list[int]] = []

    @classmethod
    def of(cls, table: pd.DataFrame, tally: Tally | None) -> Self:
        totals = cls(rows=len(table), below=tally.below.tolist() if tally else [])
        if "abstain" in table:
            totals.abstained = int(table["abstain"].sum())
        if "recalibrated_lower" in table:
            is_lacking = table["label_lower"].notna() & table["recalibrated_lower"].isna()
            totals.uncalibrated = int(is_lacking.sum())
        if "outside_training" in table:
            marked = table[table["outside_training"] != ""]
            totals.outside = Counter(marked["outside_training"])
            bounds = marked.filter(regex="(^|_)lower$").filter(regex="^(?!recalibrated_)")
            totals.unbounded = int(bounds.isna().all(axis=1).sum()) if bounds.shape[1] else 0
        return totals

    def add(self, other: "Totals") -> None:
        self.rows += other.rows
        self.abstained += other.abstained
        self.unbounded += other.unbounded
        self.uncalibrated += other.uncalibrated
        self.outside.update(other.outside)
        if other.below:
            self.below = np.add(self.below or 0, other.below).tolist()

    def notes(self, bundle: Bundle) -> Iterator[str]:
        rows, abstained, outside = self.rows, self.abstained, self.outside
        if outside:
            causes = "; ".join(f"{names} ({count:,})" for names, count in outside.most_common(3))
            empty = f", or in {self.unbounded:,} of them empty" if self.unbounded else ""
            yield (
                f"outside_training marks {outside.total():,} of {rows:,} rows as unlike any in "
                f"training, so their bounds are wider{empty}. The commonest causes: {causes}"
            )
        if bundle.threshold:
            yield (
                f"abstain marks {abstained:,} of {rows:,} rows ({abstained / rows:.0%}) to pass to "
                f"a person; it marked {1 - bundle.threshold.kept:.0%} of the validation rows"
            )
        tally = Tally(rows, np.array(self.below))
        if bundle.reference and self.below and (drifts := bundle.reference.drifts(tally)):
            yield note_of(drifts)
        if self.uncalibrated:
            yield (
                f"recalibrated_lower and recalibrated_upper are empty in {self.uncalibrated:,} of "
                f"{rows:,} rows, since too few validation rows had a similar probability; the "
                "other columns are not affected"
            )
