"""Check the posteriors that a user gives for a member, and store them as results of phases."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from members import SWAG, Posterior, files
from members.errors import DivergedError, InputError
from members.posteriors.base import Base
from members.posteriors.posterior import check_fits, relative_to
from orchestrator.methods import METHODS, OWN
from orchestrator.settings.checking import offer
from orchestrator.store.phases import Epoch, TrainingUpdate, upload_name
from orchestrator.store.storage import Storage

KEYS = ("deep_ensemble", "multiswag", "multiswa")
_EXPECTED = 'a Posterior, or a dict of them by method, such as {"multiswag": swag.posterior()}'
BUILD_IT = "Add layers, adapters or hooks in the function that model.name names, or with model.lora"


def method_of(posterior: Posterior) -> str:
    """Tell a Gaussian, an average of snapshots and one network's weights apart."""
    if posterior.kind == "snapshots":
        raise InputError("it holds the samples of a chain or of FGE, not a Gaussian")
    if posterior.variance:
        return "multiswag"
    return "multiswa" if posterior.snapshots > 1 else "deep_ensemble"


def by_phase(returned: Any) -> dict[str, Posterior]:
    """Check what a training function returned, and give each posterior its phase."""
    if isinstance(returned, Posterior):
        returned = {method_of(returned): returned}
    if not isinstance(returned, Mapping) or not returned:
        raise InputError(f"it returned {_described(returned)}, and must return {_EXPECTED}")
    for key, posterior in returned.items():
        if key not in KEYS:
            raise InputError(f"it returned the key {key!r:.60}{offer(str(key), KEYS)}")
        if not isinstance(posterior, Posterior):
            raise InputError(f"'{key}' is {_described(posterior)}, and must be a Posterior")
        found = method_of(posterior)
        if key == "multiswag" != found:
            raise InputError(f"'{key}' is one set of weights; give the posterior() of a SWAG")
        if key == "deep_ensemble" != found:
            raise InputError(
                f"'{key}' is an average of snapshots; give Posterior.from_model(model)"
            )
    if {"multiswa", "multiswag"} <= returned.keys():
        raise InputError("'multiswa' follows from 'multiswag': return only that one")
    return {METHODS[key].phase.name: posterior for key, posterior in returned.items()}


def _described(value: object) -> str:
    if isinstance(value, SWAG):
        return "a SWAG, not its posterior()"
    if isinstance(value, nn.Module):
        return "a model, not Posterior.from_model(model)"
    return "None" if value is None else f"a {type(value).__name__}"


def write_posterior(
    posterior: Posterior, model: nn.Module, base: Base, storage: Storage, member: int, phase: str
) -> TrainingUpdate:
    """Check a posterior against the member's network, and upload it without the base."""
    try:
        check_fits(posterior, model)
    except InputError as error:
        raise InputError(
            f"it is not over the network of model.name ({error}). {BUILD_IT}"
        ) from None
    for name, tensor in (*posterior.mean.items(), *posterior.variance.items()):
        if not tensor.isfinite().all():
            raise DivergedError(f"'{name}' is not finite: training diverged")
    upload = upload_name(member, phase)
    storage.create(upload, relative_to(base, posterior, model).in_chunks())
    return TrainingUpdate(phase, 0, "", [], result=upload)


def write_summary(
    storage: Storage, member: int, device: str, history: list[Epoch], **facts: Any
) -> TrainingUpdate:
    """Upload the result of the phase `OWN`, which marks the member as trained."""
    upload = upload_name(member, OWN)
    storage.create(upload, files.encode_in_chunks("checkpoint", {}, facts))
    return TrainingUpdate(OWN, len(history), device, history, result=upload)
