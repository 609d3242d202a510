"""The methods that a run can compare. To add one, write its module and list it in `METHODS`."""

from dataclasses import replace

from orchestrator.methods import cyclic, dropout, ensemble, laplace, sgmcmc, swag, variational
from orchestrator.methods.interface import Method, Phase

# The order is that of tables and of the colours in figures.
METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        ensemble.DEEP_ENSEMBLE,
        swag.MULTISWA,
        swag.MULTISWAG,
        swag.DIAGONAL_MULTISWAG,
        cyclic.CYCLIC_MULTISWA,
        cyclic.FGE,
        *sgmcmc.SAMPLERS,
        dropout.MC_DROPOUT,
        dropout.MULTISWA_DROPOUT,
        ensemble.DEEP_ENSEMBLE.tempered("Tempered ensemble"),
        swag.MULTISWA.tempered("Tempered MultiSWA"),
        laplace.LAPLACE,
        swag.MULTISWAG.tempered("Tempered MultiSWAG"),
        variational.VARIATIONAL,
    )
}
PHASES: dict[str, Phase] = {
    phase.name: phase
    for phase in (ensemble.PRETRAINING, *(m.phase for m in METHODS.values()), ensemble.OWN_TRAINING)
}
PRETRAIN, SWAG = ensemble.PRETRAINING.name, swag.SWAG_PHASE.name
ANNEAL, OWN = ensemble.ANNEALING.name, ensemble.OWN_TRAINING.name


def method_named(name: str) -> Method:
    """One of `METHODS`, or MultiSWAG at a later branchout, such as "multiswag@fc"."""
    branchout = name.partition("@")[2]
    return replace(swag.MULTISWAG, name=name, branchout=branchout) if branchout else METHODS[name]


def phase_named(name: str) -> Phase:
    """One of `PHASES`. A name may end in a variant, as "swag-0.01" does in a learning rate."""
    return PHASES[name.partition("-")[0]]


def phases_for(methods: list[str], own_training: bool = False) -> list[Phase]:
    """Pretraining, or else the user's own training, and then the phases that those methods need."""
    needed = {METHODS[name].phase.name for name in methods}
    first = PHASES[OWN if own_training else PRETRAIN]
    return [first, *(phase for phase in PHASES.values() if phase.name in needed)]


def default_method(methods: list[str]) -> str:
    """The method that represents a run, unless the user names another."""
    return "multiswag" if "multiswag" in methods else methods[0]


def branching_at(branchout: str) -> str:
    """The name under which MultiSWAG at a later branchout is scored."""
    return f"multiswag@{branchout}"
