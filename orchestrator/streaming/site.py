"""Where one command prepares data: in which folder, and on which workers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from members.errors import InputError
from members.usercode import held
from orchestrator.distributed.cluster import runtime
from orchestrator.locations import Location, check_whole, locate
from orchestrator.progress import Display
from orchestrator.settings import Experiment
from orchestrator.streaming.cache import FOLDER, SourceCache
from orchestrator.streaming.files import Files
from orchestrator.streaming.workers import ThisProcess, Workers


@dataclass
class Site:
    """Unless `data.cache` is set, data is prepared beside the folder `out`."""

    out: Location = Path("runs", "run")
    display: Display = field(default_factory=Display)
    # The files of each `ray.data.Dataset`, so that a study runs it only once.
    _copies: dict[str, Files] = field(default_factory=dict)

    def cache(self, experiment: Experiment) -> Location:
        check_whole("data.cache", given := experiment.data.cache)
        # A run records the default folder, which means nothing once the run is on another machine.
        if given and ((place := locate(given)).name != FOLDER or place.parent.exists()):
            return place
        return (self.out.resolve() if isinstance(self.out, Path) else self.out).parent / FOLDER

    @contextmanager
    def workers(self, experiment: Experiment) -> Iterator[Workers]:
        """Yield the workers of the experiment's engine. Ray is embedded, unless it is connected."""
        if experiment.resources.engine == "local":
            yield ThisProcess()
            return
        with ExitStack() as stack:
            stack.enter_context(runtime.ray_session())
            from orchestrator.streaming.on_ray.workers import RayWorkers

            yield RayWorkers(stack, "preparing the data", experiment.resources.workers)

    def copy_of_dataset(self, experiment: Experiment) -> Files:
        """Write the `ray.data.Dataset` that `data.source` names as Parquet files."""
        if (name := experiment.data.source) in self._copies:
            return self._copies[name]
        if experiment.resources.engine == "local":
            raise InputError('data.source: a ray.data.Dataset needs resources.engine = "ray"')
        cache = SourceCache(self.cache(experiment), "Datasets", "as-Parquet")
        with self.workers(experiment) as workers:
            from orchestrator.streaming.on_ray.datasets import write_dataset

            storage = cache.storage(workers, self.display.note)
            names = write_dataset(held.object_named(name), storage)
        self._copies[name] = Files(cache.path, dict.fromkeys(names, "")).only(names)
        return self._copies[name]
