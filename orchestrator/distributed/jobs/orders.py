"""Turn a command's arguments into an order: what the job calls, and the files that it needs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from members.errors import InputError
from orchestrator.distributed.jobs import stored
from orchestrator.distributed.jobs.client import Jobs
from orchestrator.distributed.jobs.local_files import (
    DATA_SETTINGS,
    is_here,
    named_paths,
    with_own_home,
)
from orchestrator.locations import check_folder, is_uri, locate
from orchestrator.output_tables import check_out, is_folder_out
from orchestrator.settings import Experiment
from orchestrator.store import archiving
from orchestrator.store.folder import Folder
from orchestrator.store.head import usual_storage
from orchestrator.store.origins import with_inherited

EXPORT_SETTINGS = (*(key for key in DATA_SETTINGS if key.startswith("data.")), "model.name")


@dataclass
class Order:
    """A call of the ordinary command `kind`. `storage` is its folder, and `out` the user's copy.

    The job gives the command its folder as the argument `folder_as`, or the `output` in that
    folder. Among `arguments`, it finds each {"path": …} on the head, and builds {"settings": …}.
    `paths` has the setting or argument that names each path. `seed` is a local run to start from.
    """

    kind: str
    arguments: dict[str, Any]
    out: str
    storage: str
    folder_as: str = "out"
    output: str = ""
    experiment: Experiment | None = None
    paths: dict[str, str] = field(default_factory=dict)
    seed: str = ""


def order_for(jobs: Jobs, kind: str, storage: str | None, **arguments: Any) -> Order:
    """`arguments` are those of the ordinary command."""
    prepare = _PREPARED_BY.get(kind, _training)
    return prepare(jobs, kind, storage and storage.rstrip("/"), **arguments)


def _training(
    jobs: Jobs, kind: str, storage: str | None, experiment: str, out: str, sets: list[str] | None
) -> Order:
    settings, out = _on_ray(_load(experiment, sets)), _whole(out)
    if is_uri(out) and storage not in (None, out):
        raise InputError("--storage: a job with a URI for --out keeps its files there")
    storage = storage or (out if is_uri(out) else usual_storage(out))
    if storage != out:
        archiving.check_destination(Path(out))
    arguments = {"experiment": {"settings": settings.model_dump(exclude_unset=True)}}
    if (first := settings.model.start_from) and is_here(first):
        settings = with_inherited(settings, None)  # The job needs the files that those name too.
    return Order(kind, arguments, out, storage, experiment=settings, paths=named_paths(settings))


def _evaluating(
    jobs: Jobs, kind: str, storage: str | None, target: str, out: str | None, sets: list[str] | None
) -> Order:
    run = _run_named(jobs, out or target, storage)
    if out:
        settings, folder_as = _load(target, sets), "out"
        arguments: dict[str, Any] = {
            "target": {"settings": settings.model_dump(exclude_unset=True)}
        }
    else:
        (settings, arguments), folder_as = _changed(run.experiment, sets), "target"
    order = Order(kind, arguments, run.out, run.storage, folder_as, experiment=_on_ray(settings))
    order.paths = named_paths(settings)
    if not run.storage:
        order.storage, order.seed, order.paths[run.out] = usual_storage(run.out), run.out, "RUN"
    return order


def _exporting(
    jobs: Jobs,
    kind: str,
    storage: str | None,
    run: str,
    out: str,
    sets: list[str] | None,
    **options: Any,
) -> Order:
    archiving.check_output(out)
    found, out = _run_named(jobs, run, storage), _whole(out)
    settings, changes = _changed(found.experiment, sets)
    arguments = options | changes | {"run": {"path": found.storage or found.out}}
    paths = named_paths(settings, EXPORT_SETTINGS) | ({} if found.storage else {found.out: "RUN"})
    return Order(kind, arguments, out, usual_storage(out, kind), "out", "model", settings, paths)


def _predicting(
    jobs: Jobs, kind: str, storage: None, model: Path, source: str, out: str, **options: Any
) -> Order:
    check_out(out, source)
    paths = {"model": _path(model), "source": source if is_uri(source) else _path(source)}
    arguments = options | {name: {"path": path} for name, path in paths.items()}
    order = Order(kind, arguments | {"address": "auto"}, _whole(out), storage=_whole(out))
    order.paths = {paths["model"]: "MODEL"} | ({} if is_uri(source) else {paths["source"]: "INPUT"})
    if not is_uri(out):
        check_folder(Path(out).parent)
        order.storage, order.output = usual_storage(order.out, kind), "predictions"
        if is_folder_out(out):
            archiving.check_output(out)
        else:
            order.output += Path(out).suffix
    return order


_PREPARED_BY: dict[str, Callable[..., Order]] = {
    "evaluate": _evaluating,
    "export": _exporting,
    "predict": _predicting,
}


def _run_named(jobs: Jobs, name: str, storage: str | None) -> stored.StoredRun:
    """Find a trained run. It has no `storage` if it is a local folder, until the head is asked."""
    if is_uri(name):
        return stored.run_at(jobs, None, [out := _whole(name)])._replace(out=out)
    if is_here(out := _whole(name)):
        return stored.StoredRun(storage or "", out, Folder(out).experiment)
    usual = usual_storage(out)
    run = stored.run_at(
        jobs, None if storage else name, [storage] if storage else [usual, _path(name)]
    )
    return run._replace(out=run.out or (out if run.storage in (usual, storage) else run.storage))


def _load(source: str, sets: list[str] | None) -> Experiment:
    experiment, folder = Experiment.read(source)
    return _anchored(experiment.anchored(folder, for_job=True).override(sets or ()))


def _changed(experiment: Experiment, sets: list[str] | None) -> tuple[Experiment, dict[str, Any]]:
    """Apply `sets`. Also return them as the job's argument, with their paths made whole."""
    before, after = experiment.flat(), _anchored(experiment.override(sets or ()))
    given = [text.partition("=")[0].strip() + "." for text in sets or ()]
    changes = {
        key: value
        for key, value in after.flat().items()
        if value != before[key] or any(one.startswith(f"{key}.") for one in given)
    }
    return after, {"sets": changes}


def _anchored(experiment: Experiment) -> Experiment:
    return with_own_home(experiment.anchored(Path.cwd(), for_job=True))


def _on_ray(experiment: Experiment) -> Experiment:
    if experiment.resources.engine == "local":
        raise InputError(
            "resources.engine: `multiswag submit` needs Ray, and the engine is local; add --set "
            "resources.engine=ray, or leave out `submit`"
        )
    return experiment


def _whole(out: str) -> str:
    return out.rstrip("/") if is_uri(out) else str(locate(out).resolve())


def _path(given: str | Path) -> str:
    """Make a path whole, unless it starts at the head's home or root."""
    is_remote = str(given).startswith(("~", "/")) and not Path(given).exists()
    return str(given) if is_remote else os.path.abspath(given)  # noqa: PTH100
