"""Measure how well a study uses its workers, and what it costs the driver.

python -m benchmarks.scheduling busy     # 24 runs of 4 sleeping members, on 16 Ray workers
python -m benchmarks.scheduling shared   # a study of 12 small runs, against those runs one by one
python -m benchmarks.scheduling tasks    # the driver's time for a task, on 1,000 simulated workers
python -m benchmarks.scheduling memory   # the driver's memory for 10 and for 100 runs
"""

import argparse
import heapq
import random
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from unittest.mock import patch

from multiswag import Experiment, study
from orchestrator.actor.worker import Task
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.tasks import Attempt, Context
from orchestrator.distributed.cluster.runtime import ray_session
from orchestrator.progress import Display

SMALL = {
    "model.name": "mlp",
    "train.epochs": 10,
    "swag.epochs": 5,
    "ensemble.members": 2,
    "evaluate.samples": 5,
    "evaluate.branchouts": [],
    "evaluate.surface_points": 0,
}
SLEEPER = """import random
import time

from multiswag import SWAG


def train(member):
    time.sleep(random.Random(member.seed).uniform(10, 50))
    swag = SWAG(member.model, rank=2)
    for _ in range(3):
        member.model.fc.reset_parameters()
        swag.collect()
    return swag.posterior()
"""
# Runs the command line, and then prints the process's peak memory in kilobytes.
WITH_PEAK = """import atexit, resource
from orchestrator.cli import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
main()
"""


def busy(out, workers=16):
    """Count from the first task's start to that of the last member."""
    spans, start, end = {}, Attempt.start, Attempt.end

    def started(attempt, node):
        spans[attempt.priority] = [time.time(), None, attempt.task]
        return start(attempt, node)

    def ended(attempt, *outcome, **named):
        if span := spans.get(attempt.priority):
            span[1] = time.time()
        end(attempt, *outcome, **named)

    (out / "sleeper.py").write_text(SLEEPER)
    settings = {key: SMALL[key] for key in SMALL if key.startswith(("model", "evaluate"))}
    settings |= {"train.function": f"{out}/sleeper.py:train", "study.seeds": 24}
    with (
        ray_session(num_cpus=workers),
        patch.object(Attempt, "start", started),
        patch.object(Attempt, "end", ended),
    ):
        study(Experiment().override(settings), out / "study")
    members = [one for one in spans.values() if type(one[2]).__name__ == "TrainMembers"]
    first, last = min(one[0] for one in spans.values()), max(one[0] for one in members)
    for name, some in (("any task", spans.values()), ("a member", members)):
        seconds = sum(max(min(stop, last) - begin, 0) for begin, stop, _ in some)
        print(f"Busy with {name}: {seconds / workers / (last - first):.1%} of {last - first:.0f} s")


def command(name, out, **more):
    """Return the seconds that the command took, and its peak memory in megabytes."""
    sets = [f"--set={key}={value}" for key, value in (SMALL | more).items()]
    (out.parent / "empty.toml").touch()
    words = [sys.executable, "-c", WITH_PEAK, name, out.parent / "empty.toml", "--out", out, *sets]
    start = time.monotonic()
    done = subprocess.run(words, check=True, capture_output=True, text=True)
    return time.monotonic() - start, int(done.stdout.split()[-1]) / 1000


def shared(out, runs=12):
    """The runs differ in their seed, so that they share no training."""
    at_once, _ = command("study", out / "study", **{"study.seeds": runs})
    alone = sum(command("run", out / str(seed), seed=seed)[0] for seed in range(runs))
    print(f"A study: {at_once:.0f} s. One by one: {alone:.0f} s. Ratio: {at_once / alone:.2f}")


def memory(out):
    for runs in (10, 100):
        settings = {"study.seeds": runs, "train.epochs": 2, "ensemble.members": 1}
        print(f"{runs} runs: {command('study', out / str(runs), **settings)[1]:.0f} MB")


class Nothing(Task):
    label = "nothing"

    def run(self, worker, send):
        pass


class Simulated:
    """An engine whose tasks take random times. One ends in each turn, which is the worst case."""

    def __init__(self, workers):
        self.workers, self.idle, self.running = workers, [None] * workers, []
        self.now, self.chance, self.numbers = 0.0, random.Random(0), count()

    def slots(self, processes=1):
        return self.workers

    def admit(self, context):
        pass

    def advance(self, backlog):
        while self.idle and backlog:
            attempt = backlog.take(self.idle.pop())
            attempt.start("node")
            ends = self.now + self.chance.random()
            heapq.heappush(self.running, (ends, next(self.numbers), attempt))
        self.now, _, attempt = heapq.heappop(self.running)
        self.idle.append(attempt.context)
        attempt.end()


def seconds_a_task(total, each):
    async def run():
        context = Context(None, None, None, display)
        await together(scheduler.run(context, Nothing()) for _ in range(each))

    async def all_runs():
        await together((run() for _ in range(total // each)), scheduler.wants_work)

    scheduler = Scheduler(lambda context: Simulated(1000), display := Display())
    start = time.process_time()
    scheduler.complete(all_runs())
    return (time.process_time() - start) / total


def tasks(out):
    for total in (10_000, 100_000):
        for each in (10, total):
            taken = 1000 * seconds_a_task(total, each)
            print(f"{total:,} tasks, {each:,} in a run: {taken:.3f} ms a task")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (busy, shared, tasks, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    with tempfile.TemporaryDirectory() as scratch:
        part(Path(scratch))
