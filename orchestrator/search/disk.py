"""The trials that a search will have, and the room that they take on the disk."""

from orchestrator.coordinator.disk import DiskUse
from orchestrator.search import candidates
from orchestrator.search.space import USUAL_TRIALS, Space
from orchestrator.search.spec import TrialSpec
from orchestrator.store.searches import SearchFolder


def sampled_trials(space: Space) -> tuple[list[TrialSpec], float]:
    """Return the trials, with those of pretraining, and how many times as many the search has.

    If the candidates are not known beforehand, a few random ones stand for them.
    """
    factor = 1.0
    if space.proposes or space.open_ended:
        count = min(space.budget, USUAL_TRIALS)
        chosen = candidates.at_random(space.axes, count, space.experiment.seed)
        factor = space.budget / len(chosen)
    else:
        chosen = space.candidates([])
    trials = (spec for one in chosen for spec in space.trials(one))
    return list(
        {one.name: one for spec in trials for one in (spec.after, spec) if one}.values()
    ), factor


def trial_bytes(space: Space, folder: SearchFolder | None = None) -> int:
    """Count the weights that the search has still to store, if all its trials run."""
    specs, factor = sampled_trials(space)
    uses: dict[tuple[str, int], DiskUse] = {}
    members, total, begun = range(space.tune.members), 0, folder and folder.has_begun()
    due = [one for one in specs if not (folder and begun) or one.is_due(one.record_in(folder))]
    for spec in due:
        plan, inner = spec.variant.plan, folder and folder.inner(spec.inner)
        use = uses.setdefault((spec.inner, plan.rank), DiskUse(plan, space.data_for(spec.settings)))
        missing = [m for m in members if not inner or inner.missing_phases(m, [spec.stored_as])]
        total += use.results(spec.phase, missing)
    if factor > 1 and folder and begun:  # The sample is not among the trials that have begun.
        factor *= max(1 - len(folder.candidates()) / space.budget, 0)
    return int(factor * total) + (
        DiskUse(space.plan, space.data).unwritten(folder)
        if due and not space.varies_pretraining
        else 0
    )
