"""The methods compared. Each is a tail of training and a way to read that tail's posterior."""

from collections.abc import Callable
from typing import NamedTuple

from members import Posterior

PRETRAIN = "pretrain"
ANNEAL = "anneal"
SWAG = "swag"


class Method(NamedTuple):
    label: str
    tail: str
    sampled: bool = False
    view: Callable[[Posterior], Posterior] = lambda posterior: posterior


METHODS = {
    "deep_ensemble": Method("Deep ensemble", ANNEAL),
    "multiswa": Method("MultiSWA", SWAG, view=Posterior.at_mean),
    "multiswag": Method("MultiSWAG", SWAG, sampled=True),
}
