"""The compute of a 4 × 3 × 4 search, against training and scoring each setting from scratch.

Compute is CPU time. The search is charged all that the machine does meanwhile, Ray and loading
the data included, so run this on an idle machine. The baseline is timed on two settings, without
Ray or loading, and the cheaper of the two is scaled to all 48.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import psutil
import torch

from members.evaluation import metrics
from multiswag import Experiment, tune
from orchestrator.actor.loop import PhaseTrainer
from orchestrator.actor.worker import Worker
from orchestrator.conditions import Condition
from orchestrator.data import load_dataset
from orchestrator.evaluator.scoring import Scorer
from orchestrator.evaluator.shards import Shard
from orchestrator.methods import PRETRAIN, SWAG
from orchestrator.planning.building import make_plan
from orchestrator.planning.defaults import resolved
from orchestrator.store.storage import DirectStorage

GRID = {
    "lr": [0.0125, 0.025, 0.05, 0.1],
    "rank": [2, 5, 15],
    "branchout": ["conv1", "layer2", "layer3", "fc"],
    "scale": [0.5],
}
# The most costly setting and the cheapest.
TIMED = [
    {"lr": 0.05, "rank": 15, "branchout": "conv1"},
    {"lr": 0.025, "rank": 2, "branchout": "fc"},
]


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def from_scratch(experiment: Experiment) -> tuple[float, float]:
    """One setting's CPU seconds and validation NLL."""
    torch.set_num_threads(1)
    device = torch.device("cpu")
    data = load_dataset(experiment.data, experiment.seed, test=False)
    plan = make_plan(resolved(experiment, data), data)
    worker = Worker(data, DirectStorage(Path(tempfile.mkdtemp())), device)
    phases = [PhaseTrainer(plan, worker, name, 0) for name in (PRETRAIN, SWAG)]
    pretrain, collection = phases

    start = time.process_time()
    list(pretrain.trainer.steps())
    collection.trainer.fork(pretrain.trainer.state())
    list(collection.trainer.steps())
    scorer = Scorer(plan, worker, "validation", [Condition()])
    shard = Shard("multiswag", 0, range(plan.draws("multiswag")), range(len(scorer.batches)))
    assert collection.swag
    prediction = scorer.score(plan, shard, collection.swag.posterior()).prediction
    nll = metrics.nll(prediction, data.targets("validation", 1)).value
    assert nll is not None
    return time.process_time() - start, nll


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10 as folders of images")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the search")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists, and a resumed search would look free")
    experiment = Experiment.load("cifar10-small", arguments.set).override(
        {"data.source": arguments.data, "resources.gpus_per_member": 0}
    )

    start, wall = busy_seconds(), time.monotonic()
    trials = tune(experiment.override({"tune": GRID | {"early_stop": False}}), arguments.out)
    search = busy_seconds() - start
    print(
        f"search of {len(trials)}: {search:.0f} CPU s, {time.monotonic() - wall:.0f} s of wall time"
    )

    settings = [experiment.override({f"swag.{key}": one[key] for key in one}) for one in TIMED]
    with multiprocessing.get_context("spawn").Pool(len(settings)) as pool:
        timings = pool.map(from_scratch, settings)
    sliced = trials.set_index(list(TIMED[0]))["nll"].to_dict()
    for one, (seconds, nll) in zip(TIMED, timings, strict=True):
        in_search = sliced[tuple(one.values())]
        print(f"from scratch, {one}: {seconds:.0f} CPU s, NLL {nll:.6f} (search: {in_search:.6f})")
    baseline = len(trials) * min(seconds for seconds, _ in timings)
    print(f"from scratch, extrapolated: {baseline:.0f} CPU s")
    print(f"ratio: {baseline / search:.1f}")


if __name__ == "__main__":
    main()
