"""Take training that another run or search has already done."""

from collections.abc import Iterator

from members import files
from members.errors import InputError
from orchestrator.data import Dataset
from orchestrator.methods import ANNEAL, CYCLIC, DROPOUT, DROPOUT_SWA, PRETRAIN, SAMPLERS, SWAG
from orchestrator.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.store.folder import DATA_FUNCTION, Folder, identity
from orchestrator.store.searches import SearchFolder, tail_name

_DATA = (DATA_FUNCTION, "data.augment", "data.mean", "data.std", "data.task")
_PRETRAINING = ("seed", *_DATA, "model.", "train.")
_TAIL = (*_PRETRAINING, "swag.epochs")
_CONSTANT = (*_TAIL, "swag.optimizer", "swag.snapshot_every")
# The settings that decide a phase's trajectory, beside the data and the SWAG tail's rate.
DECIDED_BY = {
    PRETRAIN: _PRETRAINING,
    ANNEAL: _TAIL,
    SWAG: (*_CONSTANT, "swag.centre"),
    CYCLIC: (*_TAIL, "swag.optimizer", "cyclic."),
    **dict.fromkeys(SAMPLERS, (*_TAIL, "sampler.")),
    DROPOUT: (*_TAIL, "dropout."),
    DROPOUT_SWA: (*_CONSTANT, "swag.lr", "dropout."),
}


def adopt(plan: Plan, folder: Folder, rates: dict[str, float]) -> Iterator[str]:
    """Copy in the phases that `folder` lacks from those in `reuse`, and say what was taken.

    `rates` gives the constant rate of each SWAG tail that `folder` wants, by its name there.
    """
    sources = [source for path in plan.experiment.reuse if (source := _readable(path))]
    sources = [source for source in sources if source.path != folder.path]
    members = range(plan.experiment.ensemble.members)
    names = [*(phase for phase in plan.recipes if phase != SWAG), *rates]
    if (
        plan.experiment.reuse
        and not sources
        and any(folder.missing_phases(m, names) for m in members)
    ):
        yield f"Nothing to reuse: found no run or search in {', '.join(plan.experiment.reuse)}"
    for source in sources:
        for member in members:
            taken = [
                name
                for name in folder.missing_phases(member, names)
                if _take(plan, source, folder, member, name, rates.get(name))
            ]
            if taken:
                yield f"member {member} reuses {', '.join(taken)} from {source.path}"
        if difference := _difference(plan, source, folder, PRETRAIN):
            yield f"Nothing to reuse in {source.path}: it differs in {difference}"


def predecessor(experiment: Experiment, data: Dataset) -> Experiment | None:
    """The experiment of a folder in `reuse` that is older than β-NLL, and has these training rows.

    Its defaults are kept, or none of its training would fit.
    """
    for source in filter(None, map(_readable, experiment.reuse)):
        older = "beta_nll" not in source.record["experiment"]["train"]
        if older and source.record["data"]["digests"]["train"] == data.digests["train"]:
            return source.experiment.override({"model.checkpoints": []})
    return None


def _readable(path: str) -> Folder | None:
    try:
        source = Folder(path)
        return source if source.record else None
    except InputError:
        return None


def _take(
    plan: Plan, source: Folder, folder: Folder, member: int, name: str, lr: float | None
) -> bool:
    there = name
    if lr is not None:
        searched = source.record["kind"] == SearchFolder.KIND
        there = SWAG if not searched and source.experiment.swag.lr == lr else tail_name(lr)
    path = source.phase_path(member, there)
    if not path.exists() or _difference(plan, source, folder, name if lr is None else SWAG):
        return False
    if source.start_of(member) != folder.start_of(member):
        return False
    if name == PRETRAIN:
        content = files.encode("checkpoint", *files.read(path, "checkpoint"))
    else:
        posterior = source.read_posterior(member, there)
        if lr is not None:
            if posterior.rank < plan.rank or not posterior.variance.keys() >= set(plan.sampled):
                return False
            posterior = posterior.sliced(plan.rank, plan.sampled)
        content = posterior.to_bytes()
    folder.write_phase(member, name, content, source.read_history(member, there))
    return True


def _difference(plan: Plan, source: Folder, folder: Folder, phase: str) -> str | None:
    theirs, ours = identity(source.experiment), identity(folder.experiment)
    for key, value in ours.items():
        deciding = key.startswith(DECIDED_BY[phase]) and not key.startswith(Folder.MAY_CHANGE)
        if deciding and theirs[key] != value:
            return key
    if plan.sources and not source.may_rest_on(plan.sources):
        return "your code"
    data = [one.record["data"] for one in (source, folder)]
    same = len({(one["digests"]["train"], len(one["classes"])) for one in data}) == 1
    return None if same else "its training data"
