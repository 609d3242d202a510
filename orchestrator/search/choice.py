"""A run's own search: it tries SWAG's learning rates, windows and scales on validation rows."""

from dataclasses import replace

from torch import Tensor

from members.errors import DivergedError
from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.likelihoods.averaging import mean_of
from orchestrator.conditions import VALIDATION
from orchestrator.coordinator.flows import together
from orchestrator.evaluator.evaluator import Evaluator
from orchestrator.evaluator.scoring import batches_under
from orchestrator.evaluator.shards import Shard
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.search.candidates import Candidate
from orchestrator.search.choice_space import LEAST_DRAWS, LR, SCALE, ChoiceSpace
from orchestrator.search.selection import held_out_minus_chosen, select
from orchestrator.store.choices import StoredChoice
from orchestrator.store.runs import RunFolder

Tried = list[tuple[Candidate, RowScores]]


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
    display.note(f"Choosing {', '.join(space.keys)} on {rows:,} validation rows")

    async def scored(candidates: list[Candidate]) -> Tried:
        found = await together(_score(space, evaluator, members, one) for one in candidates)
        return [(one, scores) for one, scores in zip(candidates, found, strict=True) if scores]

    def best() -> Candidate:
        return tried[select([scores for _, scores in tried], sample=sample)][0]

    # If no draw is finite, the default stays, and the evaluation says why it fails.
    if tried := await scored(space.first_round()):
        tried += await scored(space.second_round(best()))
    winner = best() if tried else space.default
    chosen = {key: winner[key] for key in space.keys}
    listed = [
        {key.removeprefix("swag."): value for key, value in one.items()}
        | {"nll": float(sample.mean(scores.nll))}
        for one, scores in tried
    ]
    gaps = [_optimism(space, tried, means) for means in (False, True) if tried]
    folder.write_choice(chosen, StoredChoice(listed, *gaps))
    display.note(_described(chosen))
    return replace(plan.with_settings(chosen), chosen=chosen)


async def _score(
    space: ChoiceSpace, evaluator: Evaluator, members: list[int], candidate: Candidate
) -> RowScores | None:
    """Score the whole ensemble on each validation row. Return None if a draw is not finite."""
    plan, data = space.plan.with_settings(candidate), space.data
    every = batches_under(plan.conditions, data, "test", plan)
    held_out = [at for at, (condition, _) in enumerate(every) if condition == VALIDATION]
    batches, phase = range(held_out[0], held_out[-1] + 1), space.phases[candidate[LR]]
    method, draws = "multiswag", max(space.draws, LEAST_DRAWS)
    if not candidate[SCALE]:
        method, draws = "multiswa", 1
    shards = (Shard(method, member, range(draws), batches) for member in members)
    try:
        found = await together(evaluator.predict(plan, [shard], phase) for shard in shards)
    except DivergedError:
        return None
    targets = data.targets("validation", plan.experiment.evaluate.batch_size)
    return RowScores.of(mean_of([one.prediction for one in found]), targets)


def _optimism(space: ChoiceSpace, tried: Tried, means: bool) -> RowScores:
    """Measure how much the choice flatters the rows that made it.

    With `means`, score the mean weights at each choice's rate and window, where those were tried.
    """
    data, scores = space.data, [scores for _, scores in tried]
    sizes = data.item_sizes("validation", space.plan.experiment.evaluate.batch_size)

    def chosen_on(rows: Tensor | slice) -> RowScores:
        candidate, own = tried[select(scores, rows, data.sample("validation"))]
        at_mean = (found for one, found in tried if means and one == candidate | {SCALE: 0.0})
        return next(at_mean, own)

    by_fold = (chosen_on(~fold) for fold in folds(sizes))
    return held_out_minus_chosen(by_fold, chosen_on(slice(None)), sizes)


def _described(chosen: Candidate) -> str:
    parts = [
        f"{key} = {value:g}" if value is not None else "all snapshots"
        for key, value in chosen.items()
    ]
    swa = (
        ". At scale 0 nothing is drawn, so MultiSWAG is MultiSWA" if chosen.get(SCALE) == 0 else ""
    )
    return f"Chose {', '.join(parts)}{swa}"
