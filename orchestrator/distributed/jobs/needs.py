"""What a job needs of its cluster: the packages to check for, and the user's code to send."""

from importlib.metadata import metadata
from typing import Any

from packaging.requirements import Requirement

from members.errors import InputError, error_context
from members.networks import is_hugging_face
from members.usercode import Code, Sources
from orchestrator.distributed.jobs.dashboard import Dashboard
from orchestrator.locations import S3
from orchestrator.settings import Experiment
from orchestrator.settings.values import CODE_SETTINGS, values_of

# Only some experiments import these, so a cluster may lack them.
OPTIONAL_PACKAGES = ("openpyxl", "timm")


def needs(
    dashboard: Dashboard, kind: str, experiment: Experiment | None, storage: str
) -> dict[str, Any]:
    """Check the cluster's Ray, and return the Python and the packages that the job checks for."""
    extras = _extras(kind, experiment or Experiment(), storage)
    listed = map(Requirement, metadata("multiswag").get_all("Requires-Dist") or ())
    needed = {
        one.name: one
        for one in listed
        if not one.marker or any(one.marker.evaluate({"extra": extra}) for extra in extras)
    }
    theirs, ray = dashboard.ray_version, needed["ray"].specifier
    if theirs and not ray.contains(theirs, prereleases=True):
        raise InputError(f"{dashboard.address} runs Ray {theirs}, and multiswag needs Ray {ray}")
    packages = [f"{n}{one.specifier}" for n, one in needed.items() if n not in OPTIONAL_PACKAGES]
    return {"python": metadata("multiswag")["Requires-Python"], "requirements": packages}


def own_code(experiment: Experiment) -> dict[str, Sources]:
    code: dict[str, Sources] = {}
    for key in CODE_SETTINGS:
        with error_context(key):
            named = filter(None, map(Code.named, values_of(experiment, key)))
            code |= {own.path: own.sources for own in named}
    return code


def _extras(kind: str, experiment: Experiment, storage: str) -> list[str]:
    """Return the extras of multiswag that a job is known to need."""
    texts = [storage, *(text for key in experiment.flat() for text in values_of(experiment, key))]
    is_needed = {
        "hf": any(map(is_hugging_face, values_of(experiment, "model.name"))),
        "s3": any(text.startswith(S3) for text in texts),
        "optuna": kind in ("tune", "study") and experiment.tune.search == "optuna",
        "tensorboard": bool(experiment.tracking.tensorboard),
    }
    return [extra for extra in is_needed if is_needed[extra]]
