"""Keep the network of the folder that an experiment continues or reuses."""

from contextlib import suppress

from packaging.version import Version

from members.errors import InputError
from members.networks import TABULAR
from orchestrator.data.loading import kind_of
from orchestrator.planning.filling import is_set
from orchestrator.settings import Experiment
from orchestrator.store.folder import Folder

TABULAR_FROM = Version("0.7")


def with_earlier_network(experiment: Experiment, folder: Folder | None) -> Experiment:
    """Keep a table's network from `folder`, or from a folder in `reuse` that predates `tabular`."""
    if is_set(experiment, "model.name"):
        return experiment
    earlier = [folder] if folder else []
    for address in () if folder else experiment.reuse:
        with suppress(InputError):  # A folder that cannot be read is reported when it is reused.
            if (
                Version((source := Folder(address)).record["versions"][0]["multiswag"])
                < TABULAR_FROM
            ):
                earlier.append(source)
    trained = (one for one in earlier if one.record["data"].get("kind") == "table")
    is_table = kind_of(experiment.data.source, tokenised=False) == "table"
    names = (one.experiment.model.name for one in trained if is_table)
    name = next((name for name in names if name in ("mlp", TABULAR)), None)
    return experiment.override({"model.name": name}) if name else experiment
