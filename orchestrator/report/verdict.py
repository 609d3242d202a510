"""The verdict in words: what to use, what that gains, and what it costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from members.errors import InputError
from orchestrator.analysis.finding import NEGLIGIBLE, listed
from orchestrator.conditions import ALL_SHIFTS, CLEAN, OOD, SECOND_TEST
from orchestrator.locations import Address
from orchestrator.methods import METHODS, default_method
from orchestrator.report.results import SINGLE, RunResults, Summary
from orchestrator.report.tables import amount, gap_text, number, title_of
from orchestrator.store.runs import EQUIVALENT, Analysis, RunFolder

WITHHELD = "No method is recommended until that is fixed."
OUTDATED = (
    "These results were stored without a verdict from validation rows.",
    "Run `multiswag evaluate` on the folder to get one, which trains nothing.",
)
NO_VALIDATION = (
    "No method is recommended, since the run has no validation rows and test rows must not choose.",
    "Run it into a new folder with data.validation_fraction above 0.",
)
ELSEWHERE = {"Under the shifts": ALL_SHIFTS, "On the second test set": SECOND_TEST}
TO_USE_ONE = "To export one member, or to train only one next time, add --set ensemble.members=1."
AT_SCALE_0 = "At scale 0 every draw is the mean, so MultiSWAG is MultiSWA."


@dataclass(frozen=True)
class Verdict:
    """What `verdict` returns, with the text as separate sentences."""

    method: str | None
    confirmed: bool | None
    sentences: list[str]
    notes: list[str]
    findings: list[dict[str, Any]]
    members: int | None = None

    @property
    def serious(self) -> list[dict[str, Any]]:
        return [one for one in self.findings if one["serious"]]

    @property
    def cautions(self) -> list[dict[str, Any]]:
        return [one for one in self.findings if not one["serious"]]


def verdict(run: Address) -> dict[str, Any]:
    """Return the verdict of an evaluated run, given its folder or URI, as plain values.

    - `method`: the one to use, or None if none is recommended.
    - `members`: how many members to use it with: 1 if one would do, or else all of the run's.
    - `text`: what to use, what it gains, what it costs and how it does on later dates, or why not.
    - `confirmed`: whether the test rows agree, or None if they cannot tell.
    - `notes`: further remarks, such as the settings that validation rows chose.
    - `findings`: the `check`, `finding`, `remedy` and `serious` of each health check that fired.

    `run` leaves the same in its DataFrame's `attrs["verdict"]`.
    """
    found = judged(RunResults(RunFolder(run)))
    return {
        "method": found.method,
        "members": found.members,
        "text": " ".join(found.sentences),
        "confirmed": found.confirmed,
        "notes": found.notes,
        "findings": found.findings,
    }


def recommended(folder: RunFolder) -> str:
    """Return the method that the verdict recommends. Raise InputError if there is none."""
    if (found := judged(RunResults(folder))).method:
        return found.method
    remedies = [f"Remedy: {one['remedy']}" for one in found.serious[:1]]
    methods = listed(folder.experiment.ensemble.methods, "or")
    raise InputError(
        f"--method best: {' '.join([*found.sentences, *remedies])} To export one anyway, name "
        f"{methods}"
    )


def judged(run: RunResults) -> Verdict:
    analysis, found, notes = run.analysis, run.summaries, _settings_note(run)
    if not found:
        return Verdict(None, None, list(OUTDATED), notes, _findings(analysis, None))
    choice, methods = analysis["choice"], list(analysis["mistakes"])
    method = choice["method"] if choice else methods[0] if len(methods) == 1 else None
    findings, notes = _findings(analysis, method), [*notes, *_equivalent(run)]
    later = list(_on_later_dates(run, method or default_method(methods)))
    if findings and findings[0]["serious"]:
        return Verdict(None, None, [findings[0]["finding"], WITHHELD], [*later, *notes], findings)
    if method is None:
        return Verdict(None, None, [*NO_VALIDATION, *later], notes, findings)

    left_out = {*analysis["unlearned"], *(choice["excluded"] if choice else ())}
    others = [name for name in methods if name != method and name not in left_out]
    is_one = run.one_would_do
    confirmed, use = None, f"{'Among the methods, use' if is_one else 'Use'} {found[method].label}"
    if others:
        confirmed, tested = _on_test_rows(run, method, others)
        use += f": on the validation rows it {_reason(found, choice, others)}{tested}."
    else:
        use += f", the only method {'that learned' if len(methods) > 1 else 'in this run'}."
    whose = "the whole ensemble's" if is_one else "its"
    notes = [*_once_calibrated(run, method, whose), *_elsewhere(run, method, others), *notes]
    if not is_one:
        rival = _rival(run, method, others)
        sentences = [use, _gain(run, found[method], rival), _cost(found[method], rival), *later]
        notes += _members_on_clean_rows(run)
        return Verdict(method, confirmed, sentences, notes, findings, run.members)

    holds, one_would_do = _one_would_do(run, method)
    answers = [holds, confirmed] if others else [holds]
    confirmed = False if False in answers else all(answers) or None
    figures = _gain(run, found[SINGLE], None).replace("It", "On average, one member", 1)
    cost = _cost(found[SINGLE], found[method])
    sentences = [one_would_do, use, figures, cost, TO_USE_ONE, *later]
    return Verdict(method, confirmed, sentences, notes, findings, 1)


def _one_would_do(run: RunResults, method: str) -> tuple[bool | None, str]:
    """Return whether the test rows agree that one member is enough, and the sentence."""
    held, tested = (run.analysis["one_member"][split] for split in ("validation", "test"))
    holds, clause = None, "; the test rows are too few to confirm it"
    if tested["low"] is not None:
        gap = gap_text(tested["gap"])
        if tested["gap"] <= NEGLIGIBLE:
            holds, clause = True, "; the test rows confirm it"
        elif tested["low"] > NEGLIGIBLE:
            holds, clause = False, f", but the test rows contradict that (by {gap} there)"
        else:
            clause = f"; on the test rows they lower it by {gap}, within noise of a tie"
    is_network = run.summaries[method].cost[0] == run.members
    return holds, (
        f"One {'network' if is_network else 'member'} would do: on the validation rows, "
        f"{run.members} members lower the NLL by only {gap_text(held['gap'])}{clause}."
    )


def _members_on_clean_rows(run: RunResults) -> Iterator[str]:
    """Say so if the members are kept only for the run's shifted or unknown inputs."""
    if (alone := run.analysis["one_member"]) and alone["validation"]["gap"] <= NEGLIGIBLE:
        yield (
            f"On the validation rows, {run.members} members lower the NLL of one by only "
            f"{gap_text(alone['validation']['gap'])}. Those rows cannot show what more members "
            "gain on other kinds of input, which this run also tests."
        )


def _settings_note(run: RunResults) -> list[str]:
    chosen, said = run.analysis["chosen"], []
    if values := [f"{key} = {value:g}" for key, value in chosen.items() if value is not None]:
        said.append(f"Validation rows chose {listed(values)}.")
    uses_scale = any(METHODS[name].uses_scale for name in run.experiment.ensemble.methods)
    if uses_scale and run.experiment.swag.scale == 0:
        said.append(AT_SCALE_0)
    return [" ".join(said)] if said else []


def _findings(analysis: Analysis, method: str | None) -> list[dict[str, Any]]:
    """Put the serious ones first: those that spoil the chosen method, or else every method."""
    at_stake = {method} if method else set(analysis["methods"])
    findings = [
        {key: one[key] for key in ("check", "finding", "remedy")}
        | {"serious": at_stake <= set(one["spoils"])}
        for one in analysis["health"]
    ]
    return sorted(findings, key=lambda one: not one["serious"])


def _reason(found: dict[str, Summary], choice: dict[str, Any], others: list[str]) -> str:
    if tied := [found[name] for name in others if name in choice["tied"]]:
        names = listed([one.label for one in tied]) if len(tied) < 4 else f"{len(tied)} others"
        is_cheaper = all(found[choice["method"]].cost < one.cost for one in tied)
        return f"ties with {names} and costs {'less' if is_cheaper else 'no more'}"
    gaps = [choice["validation"][name] for name in others]
    if min(gap["gap"] for gap in gaps) <= NEGLIGIBLE:
        return "ties with the best"
    is_clear = all(gap["low"] is not None and gap["low"] > 0 for gap in gaps)
    return "is clearly best" if is_clear else "is best, though within noise"


def _on_test_rows(run: RunResults, method: str, others: list[str]) -> tuple[bool | None, str]:
    """Return whether the test rows lead to the same choice, and the clause that says so."""
    found = run.summaries
    lead = {name: found[method].scores["nll"] - found[name].scores["nll"] for name in others}
    intervals = {name: run.gap_interval(CLEAN, method, name) for name in others}
    if not all(intervals.values()):
        return None, "; the test rows are too few to confirm it"
    ahead = sorted((n for n in others if lead[n] > NEGLIGIBLE), key=lambda name: -lead[name])
    for name in ahead:
        if (interval := intervals[name]) and interval[0] > 0:
            better = f"{found[name].label} has an NLL lower by {gap_text(lead[name])}"
            return False, f", but the test rows contradict that ({better})"
    if ahead:
        return None, f"; the test rows favour {found[ahead[0]].label}, within noise"
    for name in others:
        if found[name].cost < found[method].cost and lead[name] >= -NEGLIGIBLE:
            return None, f"; on the test rows the cheaper {found[name].label} ties with it"
    return True, "; the test rows confirm it"


def _rival(run: RunResults, method: str, others: list[str]) -> Summary | None:
    """Return what one would use to save cost: the best cheaper method, or else one network."""
    found = run.summaries
    if cheaper := [found[name] for name in others if found[name].cost < found[method].cost]:
        return min(cheaper, key=lambda one: one.scores["validation_nll"])
    is_itself = run.members == 1 and run.analysis["single"]["method"] == method
    return None if is_itself else found[SINGLE]


class _Figure(NamedTuple):
    """A test score, with `{}` for it in `words`. `fault` is lower for the better of two."""

    words: str
    text: str
    fault: float


def _figures(run: RunResults, entry: Summary) -> list[_Figure]:
    """Return the accuracy or RMSE, the confident mistakes, and the NLL."""
    is_several, condition = run.analysis["target_names"], list(entry.mistakes)[-1]
    rows = {CLEAN: "them", SECOND_TEST: "the second test set", OOD: "unknown inputs"}
    where = rows.get(condition) or f"them under {title_of(*condition).partition(' (')[0]}"
    wrong, nll = entry.mistakes[condition], entry.scores.get("nll", math.inf)
    last = _Figure("has a test NLL of {}", number("nll", nll), nll)
    if run.is_regression:
        tested, rmse = "standard deviations on test targets", entry.scores["rmse"]
        words = f"has an RMSE of {{}} {tested if is_several else 'on test rows'}"
        where = where.replace("them", "the targets")
        # An interval that misses under 5% is too wide, which is no gain either.
        missed = f"misses {{}} of {where} with its 95% intervals", f"{wrong:.1%}", abs(wrong - 0.05)
        return [_Figure(words, number("rmse", rmse), rmse), _Figure(*missed), last]
    tested, right = "the test rows' labels" if is_several else "test rows", entry.scores["accuracy"]
    return [
        _Figure(f"gets {{}} of {tested} right", f"{right:.1%}", -right),
        _Figure(f"is confidently wrong on {{}} of {where}", f"{wrong:.1%}", wrong),
        last,
    ]


def _gain(run: RunResults, ours: Summary, rival: Summary | None) -> str:
    """Give the test scores. Those that are worse than the rival's are called so, and come last."""
    figures = _figures(run, ours)
    if rival is None:
        return f"It {', and '.join(one.words.format(one.text) for one in figures[:2])}."
    kept: list[str] = []
    lost: list[str] = []
    has_gain = False
    for at, (mine, theirs) in enumerate(zip(figures, _figures(run, rival), strict=True)):
        is_same = mine.text == theirs.text
        is_worse = not is_same and mine.fault > theirs.fault
        if at == 2 and has_gain and not (lost or is_worse):  # The NLL would add nothing.
            break
        change = "(no change)" if is_same else f"instead of {theirs.text}"
        said, clauses = f"{mine.words.format(mine.text)} {change}", lost if is_worse else kept
        clauses.append(said if clauses else said.replace(" of them", " of test rows"))
        has_gain |= not (is_same or is_worse)
    start = f"Compared with {_in_a_sentence(rival)}, it"
    if not has_gain:
        return f"{start} gains nothing on these scores: it {listed([*kept, *lost])}."
    worse = f" But it also does worse: it {listed(lost)}." if lost else ""
    return f"{start} {', and '.join(kept)}.{worse}"


def _cost(ours: Summary, rival: Summary | None) -> str:
    def spent(entry: Summary) -> list[str]:
        return [amount(value) for value in entry.cost[: 1 + ("training_epochs" in entry.scores)]]

    passes, *epochs = spent(ours)
    text = f"It costs {passes} forward pass{'' if passes == '1' else 'es'} per input"
    text += f" and {epochs[0]} epochs of training" if epochs else ""
    if rival is None:
        return f"{text}."
    if spent(rival) == spent(ours):
        return f"{text}, which is no more."
    return f"{text}, instead of {' and '.join(spent(rival))}."


def _in_a_sentence(entry: Summary) -> str:
    return entry.label.replace("Single", "a single").replace("One member", "one member")


def _elsewhere(run: RunResults, method: str, others: list[str]) -> Iterator[str]:
    """Name a method that is clearly better on data unlike the validation rows."""
    for where, condition in ELSEWHERE.items():
        places = run.ranking(condition, [method, *others])
        for place in places:
            if place.method == method and place.is_worse and place.gap > NEGLIGIBLE:
                yield (
                    f"{where}, which had no part in the choice, {places[0].label} has an NLL lower "
                    f"by {gap_text(place.gap)}."
                )


def _equivalent(run: RunResults) -> list[str]:
    analysis, found, members = run.analysis, run.summaries, run.members
    methods = list(analysis["mistakes"])
    method = default_method(methods)
    is_yardstick = METHODS[method].stored_as == "deep_ensemble"
    if run.one_would_do or not analysis["yardstick"] or is_yardstick:
        return []
    kind = "A tempered" if METHODS[analysis["yardstick"]].tempers else "An untempered"
    needed, ours = found[method].equivalent, found[method].scores["nll"]
    ensembles = [name for name in methods if METHODS[name].stored_as == "deep_ensemble"]
    gap = min((found[name].scores["nll"] - ours for name in ensembles), default=0)
    is_tie = needed.startswith("more") and 0 < gap <= NEGLIGIBLE
    is_one = needed.split()[-1] == "1"
    tie = f", but at {members} the gap is too small to matter" if is_tie else ""
    is_fewer = found[method].scores.get(EQUIVALENT, members) < members - 0.05
    needed = f"only {needed}" if is_fewer else needed
    return [
        f"{kind} deep ensemble needs {needed} member{'' if is_one else 's'} to match the "
        f"clean test NLL of {found[method].label} with {members}{tie}."
    ]


def _once_calibrated(run: RunResults, method: str, whose: str) -> Iterator[str]:
    """Give a regression's conformal coverage, since its other figures are before calibration."""
    level, held = run.analysis["level"], run.summaries[method].scores.get("conformal_coverage", 0)
    if run.is_regression and level and held > 0:
        yield (
            f"Once calibrated, as an export gives them, {whose} {100 * level:g}% intervals hold "
            f"{held:.1%} of the test targets."
        )


def _on_later_dates(run: RunResults, method: str) -> Iterator[str]:
    """Yield a sentence for each column whose latest rows were tested."""
    regions = "intervals" if run.is_regression else "sets"
    given_up = "leaves their bounds empty" if run.is_regression else "rules out no class for them"
    for one in run.analysis["methods"][method]["later_dates"]:
        ahead = f", for up to {one['horizon']:.0%} of the time that training spans"
        if not (one["drifts"] or one["growth"]):
            outcome = f"later dates keep their {regions}{ahead}"
        elif one["slack"] is not None:
            outcome = f"an export marks later dates, and widens their {regions}{ahead}"
        else:
            outcome = f"an export marks later dates, and {given_up}"
        trend = ". The training rows show a trend over time" if one["growth"] else ""
        yield (
            f"On the latest {one['rows']:,} rows by '{one['column']}', when trained only on "
            f"earlier ones, its {100 * run.analysis['level']:g}% {regions} held "
            f"{'only ' if one['drifts'] else ''}{one['coverage']:.0%}{trend}, so {outcome}."
        )
