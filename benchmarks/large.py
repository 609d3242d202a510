"""Measure ResNet-50 members at rank 20, whose posteriors take 2.1 GB each. It needs Linux.

python -m benchmarks.large memory [--relay]     # four members through run, export and predict
python -m benchmarks.large checkpoints          # their cost to two members, on a core each
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median, stdev

import psutil

from benchmarks.memory import write_images
from benchmarks.speed.measure import megabytes

BATCH, SIZE = 16, 64
SETTINGS = {
    "data.source": "images",
    "data.image_size": SIZE,
    "data.test_examples": 2 * BATCH,
    "data.validation_fraction": 0,
    "model.small_stem": "false",
    "train.batch_size": BATCH,
    "train.lr": 0.0005,
    "swag.epochs": 22,
    "swag.rank": 20,
    "ensemble.methods": ["multiswa", "multiswag"],
    "evaluate.samples": 3,
    "evaluate.bn_examples": BATCH,
    "evaluate.batch_size": BATCH,
    "evaluate.shifts": [],
    "evaluate.branchouts": [],
    "evaluate.surface_points": 0,
    "resources.workers": 2,
    "resources.gpus_per_member": 0,
}
# Prints what training takes above Python and PyTorch, and the weights' size, in MB.
PLAIN_TRAINING = f"""
import os, torch, torchvision
from benchmarks.speed.measure import megabytes
torch.set_num_threads(1)
torch.optim.SGD([torch.zeros(1)])
idle, model = megabytes(os.getpid(), "VmHWM"), torchvision.models.resnet50(num_classes=2)
optimizer = torch.optim.SGD(model.parameters(), 0.0005, momentum=0.9, weight_decay=3e-4)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn({BATCH}, 3, {SIZE}, {SIZE})).logsumexp(1).mean().backward()
    optimizer.step()
print(megabytes(os.getpid(), "VmHWM") - idle, sum(one.nbytes for one in model.parameters()) / 1e6)
"""
# Logs the start of each step. One worker starts late, so that the two take checkpoints in turn.
TIMED_NETWORK = """
import os, time, torchvision

def build(num_classes):
    model = torchvision.models.resnet50(num_classes=num_classes)
    phase = time.time()

    def log(module, inputs):
        if module.training and len(inputs[0]) == {batch}:
            if not os.path.exists(own := f"{folder}/{{os.getpid()}}.steps"):
                open(own, "w").close()
                if not os.path.exists(first := "{folder}/first"):
                    open(first, "w").close()
                    time.sleep(15)
            with open(own, "a") as file:
                print(phase, time.time(), file=file)

    model.register_forward_pre_hook(log)
    return model
"""
EPOCH_STEPS = 30


def command(
    folder: Path, *arguments: object, watch: Callable[[psutil.Process], None] = lambda _: None
) -> tuple[float, float]:
    """Run multiswag, and return the peak resident MB of its own process and of any worker."""
    line = [Path(sys.executable).with_name("multiswag"), *map(str, arguments)]
    peaks: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as screen:
        driver = psutil.Popen(line, cwd=folder, stdout=screen, stderr=subprocess.STDOUT)
        workers, listed = [], 0.0
        while driver.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # A process has just ended.
                if time.monotonic() > listed + 2:
                    listed, family = time.monotonic(), driver.children(recursive=True)
                    workers = [p for p in family if p.name().startswith(("ray::Wor", "ray::_sc"))]
                for process in (driver, *workers):
                    peaks[process.pid] = megabytes(process.pid, "VmHWM")
                for worker in workers:
                    watch(worker)
            time.sleep(0.1)
        screen.seek(0)
        if driver.returncode:
            sys.exit(screen.read())
    return peaks.pop(driver.pid), max(peaks.values(), default=0)


def sets(changes: dict[str, object]) -> list[str]:
    return [f"--set={key}={value}" for key, value in (SETTINGS | changes).items()]


def memory(folder: Path, relay: bool) -> None:
    """Unless `relay`, a checkpoint follows every step, to include their memory in a short run."""
    # In another process /proc/self is another folder, so workers cannot reach that path.
    root, peaks = "/proc/self/cwd/" if relay else "", {}
    short = {"data.train_examples": BATCH, "train.epochs": 2}
    short |= {} if relay else {"train.checkpoint_seconds": 0}
    for size, network in (("tiny", "cnn"), ("large", "torchvision:resnet50")):
        run, model = root + size, f"{root}{size}-model"
        predict = ("predict", model, "images/0", "--out", "predictions.csv")
        for step, arguments in {
            "run": ("run", "experiment.toml", "--out", run, *sets(short | {"model.name": network})),
            "export": ("export", run, "--out", model),
            "predict": predict,
            "predict --workers 2": (*predict, "--workers", 2),
        }.items():
            peaks[size, step] = command(folder, *arguments)
    print("| Peak MB | Driver, tiny members | ResNet-50 | Worker, tiny members | ResNet-50 |")
    print("| --- " * 5 + "|")
    for step in dict.fromkeys(step for _, step in peaks):
        cells = (peaks[size, step][who] for who in (0, 1) for size in ("tiny", "large"))
        print(f"| {step} | {' | '.join(f'{one:,.0f}' if one else '' for one in cells)} |")
    plain = subprocess.run([sys.executable, "-c", PLAIN_TRAINING], capture_output=True, check=True)
    training, weights = map(float, plain.stdout.split())
    needed, idle, peak = training + 22 * weights, peaks["tiny", "run"][1], peaks["large", "run"][1]
    print(
        f"\nPlain training takes {training:,.0f} MB, and a posterior {22 * weights:,.0f} MB. A "
        f"worker takes {(peak - idle) / needed:.2f} times that above a tiny member's worker, and "
        f"{peak / needed:.2f} times in all."
    )


def checkpoints(folder: Path) -> None:
    """Compare the steps during which a worker has a file open for writing with the other steps."""
    (folder / "net.py").write_text(TIMED_NETWORK.format(folder=folder, batch=BATCH))
    cores, writing = sorted(os.sched_getaffinity(0)), {}

    def watch(worker: psutil.Process) -> None:
        if worker.pid not in writing:
            os.sched_setaffinity(worker.pid, [cores.pop()])  # Its new threads inherit this.
            writing[worker.pid] = []
        if any(file.path.endswith(".partial") for file in worker.open_files()):
            writing[worker.pid].append(time.time())

    changes = {"model.name": "net.py:build", "data.train_examples": EPOCH_STEPS * BATCH}
    changes |= {"train.epochs": 4, "ensemble.members": 2}
    command(folder, "train", "experiment.toml", "--out", "run", *sets(changes), watch=watch)
    print("| Worker | Seconds | Checkpoints | Time lost | A step, s | While the other writes |")
    print("| --- " * 6 + "|")
    for number, (pid, other) in enumerate(zip(writing, reversed(writing), strict=True)):
        steps = _steps(folder / f"{pid}.steps")
        # The tensors are copied just before the file is opened.
        own = [any(start <= t <= end + 0.3 for t in writing[pid]) for start, end, _ in steps]
        others = [any(start <= t <= end for t in writing[other]) for start, end, _ in steps]
        quiet, during, lost = defaultdict(list), [], 0.0
        for (start, end, snapshot), mine, theirs in zip(steps, own, others, strict=True):
            if not (mine or theirs):
                quiet[snapshot].append(end - start)
            elif not (mine or snapshot):
                during.append(end - start)
        for (start, end, snapshot), mine in zip(steps, own, strict=True):
            lost += end - start - median(quiet[snapshot]) if mine else 0
        total = sum(end - start for start, end, _ in steps)
        count = sum(now and not before for before, now in pairwise(own))
        times = (
            f"{fmean(one):.3f} ± {stdev(one):.3f} ({len(one)})" for one in (quiet[False], during)
        )
        print(f"| {number} | {total:.0f} | {count} | {lost / total:.1%} | {' | '.join(times)} |")


def _steps(log: Path) -> list[tuple[float, float, bool]]:
    """Return each step's start and end, and whether a snapshot is taken in it."""
    phases = defaultdict(list)
    for line in log.read_text().splitlines():
        phase, start = line.split()
        phases[phase].append(float(start))
    return [
        (start, end, is_swag == 1 and step % EPOCH_STEPS == 0)
        for is_swag, starts in enumerate(phases.values())
        for step, (start, end) in enumerate(pairwise(starts), 1)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["memory", "checkpoints"])
    parser.add_argument("--relay", action="store_true", help="hide the folders from the workers")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="large-") as name:
        (Path(name) / "experiment.toml").touch()
        write_images(Path(name, "images"), 64 if options.part == "memory" else 640)
        memory(Path(name), options.relay) if options.part == "memory" else checkpoints(Path(name))


if __name__ == "__main__":
    main()
