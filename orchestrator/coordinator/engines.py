"""Choose the engine that `resources.engine` names, and start it when a task first needs it."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from members.errors import InputError
from orchestrator.coordinator.local import LocalEngine
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.tasks import Context, Engine
from orchestrator.devices import choose_device
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.locations import Address, locate
from orchestrator.progress import Display
from orchestrator.settings.sections import Resources
from orchestrator.streaming.site import Site


@contextmanager
def scheduler_for(
    resources: Resources, address: str | None, out: Address | None = None
) -> Iterator[Scheduler]:
    """Yield a command's scheduler. Its workers, and any embedded Ray, end with the block.

    `address` names a cluster to join. Large data is prepared beside the folder `out`.
    """
    is_local = resources.engine == "local"
    if is_local and address:
        raise InputError(
            "resources.engine: --address joins a Ray cluster, and the engine is local; leave out "
            'the address, or set resources.engine = "ray"'
        )
    address = address or ("auto" if joining.in_job() and not is_local else None)
    display = Display()
    with ExitStack() as stack:
        stack.callback(display.drop_bars)

        def start(first: Context) -> Engine:
            if is_local:
                return LocalEngine(choose_device(resources.gpus_per_member, display.note))
            # Ray must be set up before anything imports it.
            stack.enter_context(runtime.ray_session())
            from orchestrator.coordinator.on_ray.engine import RayEngine

            return stack.enter_context(closing(RayEngine(first.plan, display)))

        if address and not runtime.connected():
            stack.enter_context(joining.joined(address))
        yield Scheduler(start, display, Site(locate(out), display) if out else None)
