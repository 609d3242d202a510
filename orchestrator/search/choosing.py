"""The steps by which a run chooses SWAG's unset settings: train each rate, score, and keep one."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from members.evaluation.calibration.cross_fitting import RowScores
from orchestrator.methods import SWAG
from orchestrator.planning.plan import Plan, at_learning_rate
from orchestrator.search.candidate_scores import CandidateScores
from orchestrator.search.selection import best, optimism
from orchestrator.search.unset import LR, SCALE, WINDOW, Candidate, Candidates
from orchestrator.store.choices import Choice

if TYPE_CHECKING:
    from orchestrator.pipeline import RunSession


def train_each_rate(session: "RunSession", candidates: Candidates) -> None:
    plan = session.plan
    session.use(candidates.training_plan())
    try:
        session.train_members({name: lr for lr, name in candidates.phases.items() if lr})
    finally:
        session.use(plan)


def choose(session: "RunSession", candidates: Candidates) -> None:
    """Score the candidates with all members, and give the run and its folder the best."""
    keys, data = candidates.keys, session.data
    sample = data.sample("validation")
    session.display.note(
        f"Choosing {', '.join(keys)} on {data.rows('validation'):,} validation rows"
    )
    scores = _scored(session, candidates, candidates.first_round())
    # If no draw is finite, the evaluation says so.
    if scores:
        scores |= _scored(session, candidates, candidates.second_round(best(scores, sample=sample)))
    winner = best(scores, sample=sample) if scores else candidates.default
    sizes = data.item_sizes("validation", session.plan.experiment.evaluate.batch_size)
    values: dict[str, Any] = dict(zip((LR, WINDOW, SCALE), winner, strict=True))
    chosen = {key: values[key] for key in keys}
    tried = [
        one._asdict() | {"nll": float(sample.mean(found.nll))} for one, found in scores.items()
    ]
    gaps = [optimism(scores, sizes, means, sample) for means in (False, True)] if scores else []
    session.folder.write_choice(chosen, Choice(tried, *gaps))
    session.use(with_choice(session.plan, chosen))
    session.display.note(_described(chosen))


def with_choice(plan: Plan, chosen: dict[str, Any]) -> Plan:
    plan = replace(plan, experiment=plan.experiment.override(chosen), chosen=chosen)
    return at_learning_rate(plan) if LR in chosen and SWAG in plan.recipes else plan


def _scored(
    session: "RunSession", candidates: Candidates, tried: list[Candidate]
) -> dict[Candidate, RowScores]:
    if not tried:
        return {}
    work = CandidateScores(
        candidates, tried, session.folder, session.display, session.active_members
    )
    session.executor.run_shards(work)
    return {one: work.scores[one] for one in tried if one in work.scores}


def _described(chosen: dict[str, Any]) -> str:
    parts = [
        f"{key} = {value:g}" if value is not None else "all snapshots"
        for key, value in chosen.items()
    ]
    swa = (
        ". At scale 0 nothing is drawn, so MultiSWAG is MultiSWA" if chosen.get(SCALE) == 0 else ""
    )
    return f"Chose {', '.join(parts)}{swa}"
