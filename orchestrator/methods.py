"""The methods compared. Each is a tail of training and a way to read that tail's posterior."""

from typing import Literal, NamedTuple

PRETRAIN = "pretrain"
ANNEAL = "anneal"
SWAG = "swag"
CYCLIC = "cyclic"
DROPOUT = "dropout"
DROPOUT_SWA = "dropout_swa"


class Sampler(NamedTuple):
    cyclical: bool
    momentum: bool


# Each is a tail, and a method of the same name.
SAMPLERS = {
    "sgld": Sampler(cyclical=False, momentum=False),
    "sghmc": Sampler(cyclical=False, momentum=True),
    "csgld": Sampler(cyclical=True, momentum=False),
    "csghmc": Sampler(cyclical=True, momentum=True),
}


class Tail(NamedTuple):
    """`rate` is the setting to lower if it diverges. `section` holds settings of its own."""

    label: str
    rate: str
    section: str | None = None


PHASES = {
    PRETRAIN: Tail("Pretraining", "train.lr"),
    ANNEAL: Tail("Annealed", "train.lr"),
    SWAG: Tail("Constant rate", "swag.lr"),
    CYCLIC: Tail("Cyclical rate", "cyclic.lr", "cyclic"),
    "sgld": Tail("SGLD", "sampler.lr", "sampler"),
    "sghmc": Tail("SGHMC", "sampler.lr", "sampler"),
    "csgld": Tail("cSGLD", "sampler.lr", "sampler"),
    "csghmc": Tail("cSGHMC", "sampler.lr", "sampler"),
    DROPOUT: Tail("Annealed, with dropout", "train.lr", "dropout"),
    DROPOUT_SWA: Tail("Constant rate, with dropout", "swag.lr", "dropout"),
}

Reading = Literal["mean", "gaussian", "diagonal", "snapshots", "dropout"]


class Method(NamedTuple):
    """A method that `tempers` another takes that one's predictions, and adds a temperature."""

    label: str
    tail: str
    reading: Reading = "mean"
    tempers: str | None = None

    @property
    def sampled(self) -> bool:
        """Whether it takes `evaluate.samples` random draws."""
        return self.reading in ("gaussian", "diagonal", "dropout")


METHODS = {
    "deep_ensemble": Method("Deep ensemble", ANNEAL),
    "multiswa": Method("MultiSWA", SWAG),
    "multiswag": Method("MultiSWAG", SWAG, "gaussian"),
    "multiswag_diag": Method("Diagonal MultiSWAG", SWAG, "diagonal"),
    "multiswa_cyclic": Method("Cyclical MultiSWA", CYCLIC),
    "fge": Method("FGE", CYCLIC, "snapshots"),
    **{name: Method(PHASES[name].label, name, "snapshots") for name in SAMPLERS},
    "mc_dropout": Method("MC dropout", DROPOUT, "dropout"),
    "multiswa_dropout": Method("MultiSWA with dropout", DROPOUT_SWA, "dropout"),
    "deep_ensemble_temp": Method("Tempered ensemble", ANNEAL, tempers="deep_ensemble"),
    "multiswa_temp": Method("Tempered MultiSWA", SWAG, tempers="multiswa"),
}


def source_of(method: str) -> str:
    """The method whose predictions are stored for this one."""
    return METHODS[method].tempers or method


def usual_method(methods: list[str]) -> str:
    """The one that stands for a run, unless the user names another."""
    return "multiswag" if "multiswag" in methods else methods[0]


def branching_at(branchout: str) -> str:
    """MultiSWAG at a later branchout, by the name under which it is scored."""
    return f"multiswag@{branchout}"


def parts_of(name: str) -> tuple[Method, str | None]:
    """The method behind a name that is scored, and its branchout if it is one of the sweep's."""
    method, _, branchout = name.partition("@")
    return METHODS[method], branchout or None
