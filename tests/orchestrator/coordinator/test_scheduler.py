"""The scheduler, with small fake tasks on a simulated cluster that loses workers at random."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from members.errors import LostWorker, MultiswagError
from orchestrator.actor.worker import Place, Task
from orchestrator.coordinator.flows import Cancelled, complete, together, until
from orchestrator.coordinator.retries import ATTEMPTS, LostTooOften
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.tasks import Context, Supervisor
from orchestrator.distributed.failures import as_multiswag_error
from orchestrator.progress import Display

PLAN = SimpleNamespace(experiment=SimpleNamespace(resources=SimpleNamespace(cpus_per_member=1)))


@dataclass(frozen=True)
class Count(Task):
    """Counts from `start` to `stop`, a step at a time, and returns its name."""

    name: str
    stop: int = 1
    start: int = 0
    where: Place = Place.WORKER

    label = property(lambda self: self.name)
    place = property(lambda self: self.where)

    def run(self, worker, send):
        return "in the driver"


class Checkpoints(Supervisor):
    def __init__(self):
        self.saved = []

    def start(self, task, node):
        return Count(task.name, task.stop, len(self.saved))

    def receive(self, update):
        self.saved.append(update)
        return True


class Cluster:
    """An engine with a worker on each node. `is_lost` decides the fate of each step."""

    has_gpus = False

    def __init__(self, nodes, is_lost=lambda node, task: False):
        self.nodes, self.is_lost = [f"node {n}" for n in range(nodes)], is_lost
        self.running, self.loaded, self.started, self.idle_steps = {}, {}, [], 0

    def slots(self, processes=1):
        return len(self.nodes)

    def admit(self, context):
        pass

    def forget(self, context):
        self.running = {n: one for n, one in self.running.items() if one[0].context is not context}

    def advance(self, backlog):
        for node in self.nodes:
            if node not in self.running and (
                attempt := backlog.take(self.loaded.get(node), node, self.nodes)
            ):
                task = attempt.start(node)
                self.running[node] = attempt, task, iter(range(task.start, task.stop))
                self.loaded[node] = attempt.context
                self.started.append((task.name, node))
        self.idle_steps += len(self.nodes) - len(self.running)
        for node, (attempt, task, steps) in list(self.running.items()):
            if self.is_lost(node, task):
                attempt.end(error=LostWorker())
            elif (step := next(steps, None)) is None:
                attempt.end(task.name)
            else:
                attempt.receive(step)
                continue
            del self.running[node]


def scheduled(cluster):
    return Scheduler(lambda context: cluster, Display())


def new_context():
    return Context(PLAN, None, None, Display())


@settings(max_examples=150)
@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=4),
    st.integers(1, 4),
    st.floats(0, 0.6),
    st.integers(0, 1000),
)
def test_under_random_losses_each_step_is_saved_once_or_its_task_is_given_up(
    runs, nodes, rate, seed
):
    chance, losses_in_a_row, ended = random.Random(seed), Counter(), {}

    def is_lost(node, task):
        lost = chance.random() < rate
        losses_in_a_row[task.name] = losses_in_a_row[task.name] + 1 if lost else 0
        assert losses_in_a_row[task.name] <= ATTEMPTS and task.name not in ended
        return lost

    async def member(context, name, steps):
        checkpoints = Checkpoints()
        try:
            assert await scheduler.run(context, Count(name, steps), checkpoints) == name
            assert checkpoints.saved == list(range(steps))
            ended[name] = "done"
        except LostTooOften as error:
            assert losses_in_a_row[name] == ATTEMPTS and str(error).startswith(f"{name} lost")
            ended[name] = "given up"
        return name

    async def run(number, members):
        context = new_context()
        return await together(member(context, f"{number}/{m}", n) for m, n in enumerate(members))

    async def all_runs():
        return await together((run(*one) for one in enumerate(runs)), scheduler.wants_work)

    scheduler = scheduled(cluster := Cluster(nodes, is_lost))
    names = scheduler.complete(all_runs())
    assert names == [[f"{r}/{m}" for m in range(len(one))] for r, one in enumerate(runs)]
    assert len(ended) == sum(map(len, runs)) and not cluster.running


def test_runs_of_two_members_fill_eight_workers():
    async def run(number):
        context = new_context()
        await together(scheduler.run(context, Count(f"{number}", 100)) for _ in range(2))

    async def all_runs():
        await together(map(run, range(8)), scheduler.wants_work)

    scheduler = scheduled(cluster := Cluster(8))
    scheduler.complete(all_runs())
    assert cluster.idle_steps < 0.03 * 16 * 100  # One run at a time would idle for 4,800.


def test_a_node_that_loses_every_worker_fails_no_task():
    async def flow():
        context = new_context()
        return await together(scheduler.run(context, Count(str(n), 9)) for n in range(5))

    scheduler = scheduled(Cluster(2, lambda node, task: node == "node 0"))
    assert scheduler.complete(flow()) == list("01234")


def test_a_worker_keeps_to_the_run_that_it_has_loaded_and_else_takes_the_earliest():
    first, second, third = (new_context() for _ in range(3))

    async def flow():
        await scheduler.run(second, Count("loads"))
        order = (third, "third"), (first, "first"), (second, "second")
        await together(scheduler.run(context, Count(name)) for context, name in order)

    scheduler = scheduled(cluster := Cluster(1))
    scheduler.complete(flow())
    assert [name for name, _ in cluster.started] == ["loads", "second", "first", "third"]


def test_the_driver_takes_a_light_task_only_if_that_holds_up_no_other():
    context, light = new_context(), Count("on a worker", where=Place.ANYWHERE)

    async def beside_another():
        return await together([scheduler.run(context, Count("")), scheduler.run(context, light)])

    scheduler = scheduled(Cluster(1))
    assert scheduler.complete(scheduler.run(context, light)) == "in the driver"
    assert scheduler.engine is None
    assert scheduler.complete(beside_another())[1] == "on a worker"


def test_a_failure_cancels_the_other_flows_and_their_waiting_tasks():
    context, seen = new_context(), []

    async def fails():
        await scheduler.run(context, Count("first"))
        raise MultiswagError("no")

    async def waits():
        try:
            await scheduler.run(context, Count("second"))
        except BaseException as error:
            seen.append(type(error))
            raise

    async def both():
        await together([fails(), waits()])

    scheduler = scheduled(cluster := Cluster(1))
    with pytest.raises(MultiswagError, match=r"^no$"):
        scheduler.complete(both())
    scheduler.complete(scheduler.run(context, Count("third")))
    assert (seen, [name for name, _ in cluster.started]) == ([Cancelled], ["first", "third"])


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MultiswagError])
def test_an_error_of_the_engine_reaches_every_flow_even_inside_an_event_loop(kind):
    seen = []

    async def waits():
        try:
            await until(lambda: False)
        except BaseException as error:
            seen.append(type(error))
            raise

    def advance():
        raise kind

    async def notebook_cell():
        with pytest.raises(kind):
            complete(together([waits(), waits()]), advance)

    asyncio.run(notebook_cell())
    assert seen == [kind, kind]


@pytest.mark.parametrize(
    ("text", "kind"),
    [("uncorrectable ECC error", LostWorker), ("device-side assert triggered", MultiswagError)],
)
def test_a_failing_device_is_a_lost_worker_and_a_failing_kernel_is_not(text, kind):
    with pytest.raises(kind, match=text), as_multiswag_error("member 0"):
        raise torch.AcceleratorError(f"CUDA error: {text}")
