"""`multiswag estimate`: the time, disk and memory that a run, a search or a study will take."""

import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil
import torch

from members.ambient import default_state, in_turn
from members.errors import InputError, error_context
from members.inference.draws import CACHE_BYTES
from members.memory import total_memory
from members.nn.devices import is_gpu, worker_numerics
from orchestrator.costs.timing import Stopwatch
from orchestrator.costs.work import Work, WorkCounter
from orchestrator.devices import choose_device
from orchestrator.distributed.cluster.placement import worker_resources
from orchestrator.methods import phases_for
from orchestrator.pipeline import prepare
from orchestrator.planning.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.studies.cells import Grid, has_search

Kind = Literal["run", "search", "study"]

# These are not timed, and are typical of a server: importing PyTorch, starting Ray with its first
# workers, starting Ray Tune, and a study's report.
IMPORT_SECONDS, RAY_SECONDS, TUNE_SECONDS, STUDY_REPORT_SECONDS = 4.0, 10.0, 5.0, 5.0
# What a worker holds beside the timed work: Ray, or the libraries that draw a report.
UNTIMED_BYTES = 200_000_000
# A study's cells are timed for this long, or for this share of the study if that is longer.
TIMING_SECONDS, TIMING_SHARE = 15.0, 0.06


@dataclass(frozen=True)
class Estimate:
    """`parts` divides `seconds` among the steps. `disk_bytes` is the finished folder's size.

    Of a study's `cells`, the `timed_cells` stand for all.
    """

    kind: Kind
    seconds: float
    disk_bytes: int
    worker_memory_bytes: int
    peak_disk_bytes: int
    workers: int
    device: str
    parts: dict[str, float]
    runs: int = 1
    cells: int = 1
    timed_cells: int = 1


def kind_of(experiment: Experiment) -> Kind:
    if experiment.study.model_dump(exclude_defaults=True):
        return "study"
    return "search" if has_search(experiment) else "run"


@in_turn("workflow")
@default_state()
def estimate(
    experiment: Experiment,
    kind: Kind | None = None,
    workers: int | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Estimate:
    """Estimate the work from its start, on `workers` like this machine's, or on all that fit here.

    Without a `kind`, the experiment's sections decide it. Memory is measured in this process.
    """
    experiment, kind = experiment.anchored(Path.cwd()), kind or kind_of(experiment)
    resources = experiment.resources
    on_ray, device = resources.engine != "local", choose_device(resources.gpus_per_member)
    if workers and workers > 1 and not on_ray:
        raise InputError('--workers: the local engine has one; set resources.engine = "ray"')
    threads = resources.cpus_per_member or (torch.get_num_threads() if is_gpu(device) else None)
    with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch, worker_numerics(threads):
        watch = Stopwatch(device, Path(scratch), clock)
        counter = WorkCounter(watch, lambda plan: workers or _workers_here(plan, device))
        repeats = cells = 1
        if kind == "study":
            grid = Grid(experiment, has_search(experiment))
            cells, repeats = len(grid.cells), len(grid.runs) // len(grid.cells)
            works = _time_cells(grid, counter)
        else:
            works = [(counter.run if kind == "run" else counter.search)(experiment, {})]
    copies = repeats * cells / len(works)
    parts = _parts(works, copies, counter.workers)
    parts["start"] = IMPORT_SECONDS + on_ray * (RAY_SECONDS + TUNE_SECONDS * (kind == "search"))
    if kind == "study":
        parts["report"] += STUDY_REPORT_SECONDS
    disk = int(copies * sum(work.disk_bytes for work in works))
    held = min(counter.cached_bytes, CACHE_BYTES) + counter.summarising_bytes
    return Estimate(
        kind,
        seconds=round(sum(parts.values()), 1),
        disk_bytes=disk,
        worker_memory_bytes=_peak_memory() + UNTIMED_BYTES + held,
        peak_disk_bytes=disk + max(work.passing_bytes for work in works),
        workers=counter.workers,
        device=device.type,
        parts={name: round(one, 1) for name, one in parts.items() if one},
        runs=repeats * cells,
        cells=cells,
        timed_cells=len(works),
    )


def _time_cells(grid: Grid, counter: WorkCounter) -> list[Work]:
    """Return the work of one run of each cell, or of a random sample if all would take too long."""
    first, stored, cells = grid.runs[0], Counter[str](), []
    for run in grid.in_running_order():
        if (run.seed, run.fold) == (first.seed, first.fold):
            experiment = run.experiment
            phases = phases_for(experiment.ensemble.methods, experiment.own_training)
            copied = {one.name: stored[key] for one, key in zip(phases, run.keys, strict=True)}
            stored |= Counter(dict.fromkeys(run.keys, experiment.ensemble.members))
            cells.append((run, copied))
    random.Random(0).shuffle(cells)
    count = partial(counter.search, run_winners=True) if grid.searches else counter.run
    works: list[Work] = []
    start = counter.watch.clock()
    for run, copied in cells:
        with error_context(run.where):
            if not works:  # The first plan also imports things, which a study does only once.
                prepare(run.experiment)
            works.append(count(run.experiment, copied))
        whole = sum(_parts(works, len(grid.runs) / len(works), counter.workers).values())
        if counter.watch.clock() - start > max(TIMING_SECONDS, TIMING_SHARE * whole):
            break
    return works


def _parts(works: list[Work], copies: float, workers: int) -> dict[str, float]:
    """Divide the time among the steps, if each work is done that often, all on the same workers."""
    shared: dict[str, float] = defaultdict(float)
    alone: list[dict[str, float]] = []
    for work in works:
        alone.append(defaultdict(float))
        for step in work.steps:
            # The driver plans every run itself.
            sharing = 1 if step.name == "planning" else workers
            shared[step.name] += copies * sum(step.tasks) / sharing
            alone[-1][step.name] += step.seconds(workers)
    # Runs fill each other's gaps, but all of them take no less than the longest alone.
    return max([shared, *alone], key=lambda parts: sum(parts.values()))


def _workers_here(plan: Plan, device: torch.device) -> int:
    resources = plan.experiment.resources
    if resources.engine == "local":
        return 1
    gpus = torch.cuda.device_count() if is_gpu(device) else 0
    node = {"CPU": _cpus(), "GPU": gpus, "memory": total_memory()}
    request = worker_resources(resources, max(plan.member_bytes, _peak_memory()), [node])
    slots = request.slots([node])
    return max(min(slots, (resources.workers or slots) * resources.workers_per_member), 1)


def _cpus() -> float:
    """Count the CPUs that Ray would find: a container's quota, if that is less than the host's."""
    count = os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(quota / period, count)
    return count


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
