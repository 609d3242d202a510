"""A run's own search: it tries SWAG's learning rates, windows and scales on validation rows."""

from dataclasses import replace
from operator import itemgetter

from torch import Tensor

from members.errors import DivergedError
from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.likelihoods.scores import WeightsAndGroups
from orchestrator.coordinator.flows import together
from orchestrator.evaluator.evaluator import Evaluator
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.search.candidates import Candidate
from orchestrator.search.choice_space import LEAST_DRAWS, LR, SCALE, ChoiceSpace
from orchestrator.search.selection import Selection, select
from orchestrator.store.choices import StoredChoice
from orchestrator.store.runs import RunFolder

# A candidate replaces the default only if it gains this many standard errors. Clean rows cannot
# show what draws gain under a shift, so noise alone should not remove them.
LEAST_GAIN = 0.5

Scored = tuple[Candidate, RowScores]


async def choose(
    space: ChoiceSpace,
    evaluator: Evaluator,
    members: list[int],
    folder: RunFolder,
    display: Display,
) -> Plan:
    """Score the candidates with all members, record the best, and return the plan that has it."""
    plan, data = space.plan, space.data
    rows, sample = data.rows("validation"), data.sample("validation")
    sizes = data.item_sizes("validation", plan.experiment.evaluate.batch_size)
    display.note(f"Choosing {', '.join(space.keys)} on {rows:,} validation rows")

    async def scored(candidates: list[Candidate]) -> list[Scored]:
        found = await together(_score(space, evaluator, members, one) for one in candidates)
        return [(one, scores) for one, scores in zip(candidates, found, strict=True) if scores]

    def at_mean(picked: Scored) -> RowScores:
        """Score the mean weights at the candidate's rate and window, if those were tried."""
        candidate, own = picked
        return next((scores for one, scores in tried if one == candidate | {SCALE: 0.0}), own)

    # If no draw is finite, the default stays, and the evaluation says why it fails.
    winner, gaps = space.default, []
    if tried := await scored(space.first_round()):
        leader, _ = cautiously_selected(tried, sizes, sample).winner
        tried += await scored(space.second_round(leader))
        selection = cautiously_selected(tried, sizes, sample)
        winner, _ = selection.winner
        gaps = [selection.optimism(scores_of, sizes) for scores_of in (itemgetter(1), at_mean)]
    chosen = {key: winner[key] for key in space.keys}
    listed = [
        {key.removeprefix("swag."): value for key, value in one.items()}
        | {"nll": float(sample.mean(scores.nll))}
        for one, scores in tried
    ]
    folder.write_choice(chosen, StoredChoice(listed, *gaps))
    display.note(_described(chosen))
    return replace(plan.with_settings(chosen), chosen=chosen)


async def _score(
    space: ChoiceSpace, evaluator: Evaluator, members: list[int], candidate: Candidate
) -> RowScores | None:
    """Score the whole ensemble on each validation row. Return None if a draw is not finite."""
    plan, data = space.plan.with_settings(candidate), space.data
    method, draws = "multiswag", max(space.draws, LEAST_DRAWS)
    if not candidate[SCALE]:
        method, draws = "multiswa", 1
    phase = space.phases[candidate[LR]]
    try:
        found = await evaluator.on_validation(plan, method, members, draws, phase)
    except DivergedError:
        return None
    targets = data.targets("validation", plan.experiment.evaluate.batch_size)
    return RowScores.of(found, targets)


def cautiously_selected(
    tried: list[Scored], item_sizes: Tensor, sample: WeightsAndGroups
) -> Selection[Scored]:
    """Select by the gain in NLL over the default, which is the first, less `LEAST_GAIN`."""
    _, default = tried[0]
    subsets: list[Tensor | slice] = [slice(None), *(~fold for fold in folds(item_sizes))]

    def loss(gaps: Tensor, sample: WeightsAndGroups) -> float:
        mean = sample.mean(gaps)
        error = sample.by_group(sample.shares(len(gaps)) * (gaps - mean)).norm()
        return float(mean + LEAST_GAIN * error)

    def losses(one: Scored) -> list[float]:
        gaps = one[1].nll - default.nll
        return [loss(gaps[rows], sample[rows]) for rows in subsets]

    return select(tried, losses)


def _described(chosen: Candidate) -> str:
    parts = [
        f"{key} = {value:g}" if value is not None else "all snapshots"
        for key, value in chosen.items()
    ]
    swa = ". At scale 0 nothing is drawn, so MultiSWAG is MultiSWA"
    return f"Chose {', '.join(parts)}{swa if chosen.get(SCALE) == 0 else ''}"
