"""What a job needs of its cluster: the packages to check for, and the user's code to send."""

from importlib.metadata import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from members.errors import InputError, error_context
from members.networks import is_hugging_face
from members.usercode import Code, Sources, split_reference
from orchestrator.distributed.jobs.dashboard import Dashboard
from orchestrator.locations import S3
from orchestrator.settings import Experiment
from orchestrator.settings.values import CODE_SETTINGS, values_of

# Only some experiments import these, so a cluster may lack them.
OPTIONAL_PACKAGES = ("openpyxl", "timm")


def needs(
    dashboard: Dashboard, kind: str, experiment: Experiment | None, uris: list[str]
) -> dict[str, Any]:
    """Check the cluster's Ray, and return the Python and the packages that the job checks for."""
    extras = _extras(kind, experiment or Experiment(), uris)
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


def own_code(experiment: Experiment, kind: str) -> dict[str, Sources]:
    """Read the user's files. Those of a run that is trained already may be on the head alone."""
    code: dict[str, Sources] = {}
    for key in CODE_SETTINGS:
        for name in values_of(experiment, key):
            file = split_reference(name)
            if kind not in ("evaluate", "export") or (file and Path(file[0]).exists()):
                with error_context(key):
                    code |= {own.path: own.sources for own in [Code.named(name)] if own}
    return code


def _extras(kind: str, experiment: Experiment, uris: list[str]) -> list[str]:
    """Return the extras of multiswag that a job is known to need."""
    texts = [*uris, *(text for key in experiment.flat() for text in values_of(experiment, key))]
    is_needed = {
        "hf": any(map(is_hugging_face, values_of(experiment, "model.name"))),
        "s3": any(text.startswith(S3) for text in texts),
        "optuna": kind in ("tune", "study") and experiment.tune.search == "optuna",
        "tensorboard": kind != "export" and bool(experiment.tracking.tensorboard),
    }
    return [extra for extra in is_needed if is_needed[extra]]
