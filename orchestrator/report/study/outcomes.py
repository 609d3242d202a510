"""Where MultiSWAG wins, ties and loses, and what a reader must know before believing it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from members.evaluation.metrics import SCORES
from members.evaluation.resampling import t_quantile
from orchestrator.analysis.finding import NEGLIGIBLE, listed
from orchestrator.conditions import CLEAN, SECOND_TEST, Condition
from orchestrator.methods import METHODS
from orchestrator.report.study.results import Cell, StudyResults

WIN, TIE, LOSS, UNTESTED = "win", "tie", "loss", "untested"
BASELINE = "deep_ensemble"
# With fewer repeats than this, the report warns that its intervals are wide.
FEW_REPEATS = 5
# The verdict has a sentence for this many rivals. Its table has them all.
MOST_SENTENCES = 3


class Pair(NamedTuple):
    ours: str
    rival: str

    @property
    def title(self) -> str:
        return f"{METHODS[self.ours].label} against {METHODS[self.rival].label}"

    @property
    def is_uneven(self) -> bool:
        """Whether only one of the two has a temperature."""
        return bool(METHODS[self.ours].tempers) != bool(METHODS[self.rival].tempers)


class Gap(NamedTuple):
    """Our score minus the rival's, with its 95% interval."""

    value: float
    low: float
    high: float
    repeats: int

    def excludes_zero(self, among: int) -> bool:
        """Whether it does so once Bonferroni's rule has widened it for that many comparisons."""
        # A bootstrap's interval is widened as a normal one would be.
        repeats = self.repeats if self.repeats > 1 else math.inf
        wider = t_quantile(repeats, 0.025 / among) / t_quantile(repeats)
        low, high = (self.value + wider * (end - self.value) for end in (self.low, self.high))
        return bool(low > 0 or high < 0)


class Contest(NamedTuple):
    """Two methods in one cell, on one test set. `point` is the gap in accuracy or RMSE."""

    nll: Gap
    point: Gap | None
    is_spoiled: bool

    @property
    def outcome(self) -> str:
        if math.isnan(self.nll.low):
            return UNTESTED
        if self.nll.high < 0 and self.nll.value < -NEGLIGIBLE:
            return WIN
        return LOSS if self.nll.low > 0 and self.nll.value > NEGLIGIBLE else TIE

    @property
    def is_undecided(self) -> bool:
        """Whether it is a tie whose interval also holds gaps that would matter."""
        return self.outcome == TIE and max(-self.nll.low, self.nll.high) > NEGLIGIBLE

    @property
    def text(self) -> str:
        return self.outcome + "?" * self.is_undecided + "†" * self.is_spoiled


class Outcomes:
    """`contests` has, for each pair of methods, its contest in each cell and condition."""

    def __init__(self, study: StudyResults) -> None:
        self.study = study
        plain = list(dict.fromkeys(METHODS[method].stored_as for method in study.methods))
        # Without MultiSWAG, the study is about whichever method challenges the deep ensemble.
        self.subject = min(plain, key=lambda m: (m != "multiswag", m == BASELINE), default="")
        found: dict[Pair, dict[tuple[Cell, Condition], Contest]] = {}
        for cell in study.cells:
            for pair, condition, contest in _contests(cell, self.subject):
                found.setdefault(pair, {})[cell, condition] = contest
        order = sorted(METHODS, key=lambda method: METHODS[method].stored_as != BASELINE)
        pairs = sorted(found, key=lambda pair: order.index(pair.rival))
        self.contests = {pair: found[pair] for pair in pairs}
        self._all = [one for some in found.values() for one in some.values()]

    def of(self, pair: Pair, conditions: Iterable[Condition]) -> list[Contest]:
        wanted = set(conditions)
        return [one for (_, condition), one in self.contests[pair].items() if condition in wanted]

    @property
    def verdict(self) -> list[str]:
        if not self.study.finished:
            return ["No run has results yet."]
        if not self.contests:
            name = METHODS[self.subject].label
            return [f"No cell has results for both {name} and a rival, so nothing is compared."]
        lines = [self._sentence(pair) for pair in list(self.contests)[:MOST_SENTENCES]]
        if spoiled := sum(one.is_spoiled for one in self._all):
            lines.append(
                f"Do not rely on {spoiled} of the {len(self._all)} comparisons (†): a health check "
                "found one of the two methods unusable."
            )
        return lines

    def _sentence(self, pair: Pair) -> str:
        shifted = [one for one in self.study.conditions if one.severity]
        places = {"on clean test rows": [CLEAN], "under shift": shifted}
        places["on the second test set"] = [SECOND_TEST]
        parts = [
            f"{tally(contests)} {where}"
            for where, conditions in places.items()
            if (contests := self.of(pair, conditions))
        ]
        return f"{pair.title}: {'; '.join(parts)}."

    @property
    def cautions(self) -> list[str]:
        return [*self._of_runs(), *self._of_repeats(), *self._of_contests(), *self._of_fairness()]

    def _of_runs(self) -> Iterator[str]:
        study = self.study
        if failed := len({one.path.partition("/")[0] for one in study.missing}):
            yield f"Results are missing for {failed} of the {len(study.record.runs)} runs."
        for method, runs in study.unlearned.items():
            yield f"{METHODS[method].label} learned nothing in {listed(runs)}."
        if partly := {
            METHODS[method].label: None
            for cell in study.cells
            for method in cell.methods
            if cell.scores[CLEAN, method, "nll"].repeats < cell.repeats
        }:
            yield f"Some runs lack {listed([*partly], 'or')}, whose means leave those runs out."
        if study.incomplete:
            yield f"Members were left out of {listed(study.incomplete)}, so fewer were scored."
        if checks := [f"{name} in {len(one.runs)}" for name, one in study.checks.items()]:
            yield f"Health checks that fired, and in how many runs: {', '.join(checks)}."

    def _of_repeats(self) -> Iterator[str]:
        counts, unit = {one.nll.repeats for one in self._all}, self.study.unit
        if 1 in counts:
            some = "Each cell has" if len(counts) == 1 else "Some cells have"
            yield (
                f"{some} one run. Its intervals are a bootstrap over the test rows, where it has "
                "one, so another seed could reverse a win or a loss. Run three or more seeds."
            )
        if (least := min(counts - {1}, default=FEW_REPEATS)) < FEW_REPEATS:
            yield (
                f"With {least} {'runs' if ' ' in unit else unit}, an interval reaches "
                f"{t_quantile(least):.1f} standard errors on each side, so only a large and steady "
                "gap can show."
            )
        if self.study.has_folds and counts - {1}:
            yield "Folds share training rows, so intervals over them are somewhat too narrow."

    def _of_contests(self) -> Iterator[str]:
        tested = [one for one in self._all if one.outcome != UNTESTED]
        if undecided := sum(one.is_undecided for one in tested):
            ties = sum(one.outcome == TIE for one in tested)
            yield (
                f"Undecided ties (?): {undecided} of {ties}. Their intervals hold gaps above "
                f"{NEGLIGIBLE}, so they do not show that the methods are equal."
            )
        if len(tested) > 1 and (decided := [one for one in tested if one.outcome != TIE]):
            firm = [one for one in decided if one.nll.excludes_zero(among=len(tested))]
            yield (
                f"Among {len(tested)} comparisons, some may exclude zero by chance. Wins and "
                f"losses that survive Bonferroni's correction for that many: {len(firm)} of "
                f"{len(decided)}{f' ({tally(firm)})' if 0 < len(firm) < len(decided) else ''}."
            )

    def _of_fairness(self) -> Iterator[str]:
        for tempered, side in enumerate(("first method", "rival")):
            if titles := [
                pair.title
                for pair in self.contests
                if pair.is_uneven and bool(METHODS[pair.rival].tempers) == tempered
            ]:
                yield f"Only the {side} has a temperature in {listed(titles)}."
        if not self.study.record.searches and any(one.outcome == WIN for one in self._all):
            yield (
                "No search tuned the rivals, and a win can vanish once one does. A [tune] section "
                "gives every method the same search."
            )


def tally(contests: Iterable[Contest]) -> str:
    """Count the outcomes in words, such as "2 wins and 1 loss"."""
    counts = Counter(one.outcome for one in contests)
    plurals = {WIN: "wins", TIE: "ties", LOSS: "losses", UNTESTED: UNTESTED}
    parts = [
        f"{n} {one if n == 1 else many}" for one, many in plurals.items() if (n := counts[one])
    ]
    return listed(parts) if parts else ""


def _contests(cell: Cell, subject: str) -> Iterator[tuple[Pair, Condition, Contest]]:
    """Set the subject against each rival. A tempered rival meets its tempered form, if it ran."""
    forms = [method for method in cell.methods if METHODS[method].stored_as == subject]
    if cell.gaps is None or not forms:
        return
    point = SCORES[cell.task][1]
    rows = cell.gaps[cell.gaps["method"].isin(forms) & cell.gaps["metric"].isin(["nll", point])]
    gaps = {row[:5]: Gap(*row[5:]) for row in rows.itertuples(index=False, name=None)}
    for (ours, rival, shift, severity, metric), gap in gaps.items():
        alike = min(forms, key=lambda form: Pair(form, rival).is_uneven)
        if metric == "nll" and ours == alike and rival not in forms:
            other = gaps.get((ours, rival, shift, severity, point))
            contest = Contest(gap, other, bool(cell.spoiled & {ours, rival}))
            yield Pair(ours, rival), Condition(shift, severity), contest
