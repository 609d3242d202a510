"""The trials that a search will have, and the room that they take on the disk."""

from orchestrator.coordinator.disk import DiskUse
from orchestrator.search import candidates
from orchestrator.search.space import USUAL_TRIALS, Space
from orchestrator.search.spec import TrialSpec
from orchestrator.settings.tuning import Range
from orchestrator.store.searches import SearchFolder


def sampled_trials(space: Space, begun: int = 0) -> list[tuple[TrialSpec, float]]:
    """Return the trials, with those of pretraining, and how many each stands for.

    If the candidates are not known beforehand, a few random ones stand for all but those `begun`.
    """
    factor = 1.0
    if space.proposes or space.open_ended:
        count = min(space.budget, USUAL_TRIALS)
        chosen = candidates.at_random(space.axes, count, space.experiment.seed)
        factor = max(space.budget - begun, 0) / len(chosen)
    else:
        chosen = space.candidates([])
    trials = (spec for one in chosen for spec in space.trials(one))
    specs = {one.name: one for spec in trials for one in (spec.after, spec) if one}.values()
    # Candidates share a trial that no range affects.
    ranges = {key for key, axis in space.axes.items() if isinstance(axis, Range)}
    return [(spec, factor if ranges & spec.settings.keys() else 1) for spec in specs]


def trial_bytes(space: Space, folder: SearchFolder | None = None) -> int:
    """Count the weights that the search has still to store, if all its trials run."""
    folder = folder if folder and folder.has_begun() else None
    uses: dict[tuple[str, int], DiskUse] = {}
    members, total = range(space.tune.members), 0.0
    for spec, count in sampled_trials(space, len(folder.candidates()) if folder else 0):
        # A pretraining that `multiswag clean` has deleted is finished, and so is not counted.
        if folder and not spec.is_due(spec.record_in(folder)):
            continue
        plan, inner = spec.variant.plan, folder and folder.inner(spec.inner)
        use = uses.setdefault((spec.inner, plan.rank), DiskUse(plan, space.data_for(spec.settings)))
        missing = [m for m in members if not inner or inner.missing_phases(m, [spec.stored_as])]
        total += count * use.results(spec.phase, missing)
    if total and not space.varies_pretraining:
        total += DiskUse(space.plan, space.data).unwritten(folder)
    return int(total)
