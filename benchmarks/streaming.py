"""Measure streamed data at two sizes, a factor of ten apart. It needs Linux.

python -m benchmarks.streaming memory     # each process of a run on a Parquet table, on Ray
python -m benchmarks.streaming epochs     # the time of an epoch, against the same rows in memory
python -m benchmarks.streaming quality    # the test NLL likewise, also on sorted files
python -m benchmarks.streaming resume     # a run on images up to its first step, begun and resumed
"""

import argparse
import io
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import psutil
import torch
from PIL import Image

from benchmarks.speed.measure import megabytes
from members.data.batches import Batches
from members.training.trainer import Trainer
from orchestrator import Experiment, run
from orchestrator.methods import PRETRAIN
from orchestrator.pipeline import prepare
from orchestrator.streaming.site import Site

INPUTS, FILE_ROWS = 29, 250_000
SIZES = {"memory": 5_000_000, "epochs": 200_000, "quality": 100_000, "resume": 10_000}
# A tenth of the larger table.
WORKER_MEGABYTES = 1200
ONE_MEMBER = {"ensemble.members": 1, "ensemble.methods": ["multiswag"], "evaluate.samples": 3}
LOCAL = {"resources.engine": "local", "resources.gpus_per_member": 0}


def friedman(rows: int, seed: int) -> pd.DataFrame:
    """Friedman's first problem, with noise of deviation 1, in 30 columns of 8 bytes."""
    x = (generator := np.random.default_rng(seed)).random((INPUTS, rows))
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    return pd.DataFrame(x.T).add_prefix("x").assign(y=generator.normal(y))


def write_table(folder: Path, rows: int) -> Path:
    folder.mkdir(parents=True)
    for number, start in enumerate(range(0, rows, FILE_ROWS)):
        part = friedman(min(FILE_ROWS, rows - start), number)
        part.to_parquet(folder / f"part-{number}.parquet", index=False, use_dictionary=False)
    return folder


def start(folder: Path, settings: dict) -> psutil.Popen:
    """Start `multiswag run`, which prints to screen.txt."""
    (folder / "experiment.toml").touch()
    line = [Path(sys.executable).with_name("multiswag"), "run", "experiment.toml", "--out", "run"]
    line += [f"--set={key}={value}" for key, value in settings.items()]
    with (folder / "screen.txt").open("w") as screen:
        return psutil.Popen(line, cwd=folder, stdout=screen, stderr=subprocess.STDOUT)


def memory(folder: Path, rows: int) -> None:
    """The run is ended if one of Ray's processes has ever held more than `WORKER_MEGABYTES`."""
    table = write_table(folder / "table", rows)
    settings = {"data.source": table, "model.name": "mlp", "train.batch_size": 4096}
    settings |= {"train.epochs": 1, "swag.epochs": 1, "swag.lr": 0.0005}
    began, driver, prepared = time.monotonic(), start(folder, ONE_MEMBER | settings), 0.0
    peaks: dict[str, float] = defaultdict(float)
    while driver.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):  # A process has just ended.
            for process in (driver, *driver.children(recursive=True)):
                name = "driver" if process is driver else _role(process.name())
                peaks[name] = max(peaks[name], megabytes(process.pid, "VmHWM"))
        if over := [name for name in peaks if name != "driver" and peaks[name] > WORKER_MEGABYTES]:
            driver.terminate()
            driver.wait()
            sys.exit(f"{over[0]} took {peaks[over[0]]:,.0f} MB, over {WORKER_MEGABYTES:,}")
        if not prepared and (folder / "run/run.json").exists():
            prepared = time.monotonic() - began
        time.sleep(0.5)
    if driver.returncode:
        sys.exit((folder / "screen.txt").read_text())
    size = sum(path.stat().st_size for path in table.iterdir())
    print(
        f"{rows:,} rows, {size / 1e9:.1f} GB: prepared in {prepared:.0f} s, and done in "
        f"{time.monotonic() - began:.0f} s. Peak resident MB: "
        + ", ".join(f"{name} {peak:,.0f}" for name, peak in sorted(peaks.items()))
    )


def _role(name: str) -> str:
    if name.startswith("ray::Wor"):
        return "member"
    return "Ray Data task" if name.startswith("ray::Map") else "any other"


def epochs(folder: Path, rows: int) -> None:
    """Both train the default network on the same rows, in turns, each for a whole epoch.

    Processor time counts the threads that read ahead too.
    """
    torch.set_num_threads(1)
    data = {"source": write_table(folder / "table", rows), "stream": True}
    plan, data = prepare(Experiment(data=data).override(LOCAL), site=Site(folder / "run"))
    streamed = data.batches("train", plan.batch_size)
    both: dict[str, Batches] = {"streamed": streamed}
    both["in memory"] = streamed.subset(torch.arange(streamed.rows))
    times = defaultdict(list)
    for turn in range(6):
        for name, batches in both.items():
            recipe = replace(plan.recipes[PRETRAIN], epochs=2)
            steps = Trainer(plan.new_network(), batches, recipe, turn, loss=data.loss).steps()
            began = time.perf_counter(), time.process_time()
            list(islice(steps, len(batches)))
            times[name].append((time.perf_counter() - began[0], time.process_time() - began[1]))
    ratios = np.divide(times["streamed"], times["in memory"])[1:]
    print(
        f"{rows:,} rows: an epoch in memory takes {median(t for t, _ in times['in memory']):.1f} "
        f"s. Streamed, it takes {median(ratios[:, 0]):.2f} times that ({ratios[:, 0].min():.2f} "
        f"to {ratios[:, 0].max():.2f}), and {median(ratios[:, 1]):.2f} times the processor time"
    )


def quality(folder: Path, rows: int) -> None:
    """One member trains with each of three seeds. All are tested on the same other rows."""
    table = friedman(rows, 0)
    friedman(20_000, 1).to_parquet(folder / "test.parquet", index=False)
    for name, ordered in (("shuffled", table), ("sorted", table.sort_values("y"))):
        (folder / name).mkdir()
        for number, some in enumerate(np.array_split(np.arange(rows), 10)):
            ordered.iloc[some].to_parquet(folder / name / f"part-{number}.parquet", index=False)
    settings = {"train.epochs": 2, "train.weight_decay": 3 / rows, "train.batch_size": 512}
    settings |= {"swag.epochs": 1, "swag.lr": 0.0005, "swag.scale": 0.5}
    for name, stream in (("shuffled", False), ("shuffled", True), ("sorted", True)):
        data = {"source": folder / name, "test_source": folder / "test.parquet", "stream": stream}
        scores = []
        for seed in range(3):
            experiment = Experiment(seed=seed, data=data | {"validation_fraction": 0.02})
            experiment = experiment.override(ONE_MEMBER | LOCAL | settings)
            results = run(experiment, folder / f"{name}-{stream}-{seed}")
            scores.append(results.query("metric == 'nll'")["value"].item())
        way = "streamed" if stream else "in memory"
        print(f"{rows:,} rows, {name}, {way}: NLL {', '.join(f'{one:.4f}' for one in scores)}")


def write_photos(root: Path, count: int) -> int:
    """Write JPEGs of ImageNet's usual size, 500×375 and 110 kB, and return their bytes in all.

    They are copies of 500 different ones, each with its own number after its end.
    """
    generator, originals = np.random.default_rng(0), []
    for _ in range(500):
        coarse = Image.fromarray(generator.integers(200, size=(6, 8, 3), dtype=np.uint8))
        grain = generator.integers(56, size=(375, 500, 3), dtype=np.uint8)
        photo = Image.fromarray(np.asarray(coarse.resize((500, 375))) + grain)
        photo.save(file := io.BytesIO(), "JPEG", quality=93)
        originals.append(file.getvalue())
    for kind in range(100):
        (root / str(kind)).mkdir(parents=True)
    return sum(
        (root / f"{n % 100}/{n}.jpg").write_bytes(originals[n % 500] + str(n).encode())
        for n in range(count)
    )


def resume(folder: Path, count: int) -> None:
    """Each time runs from the start of the command until a member is about to step."""
    size = write_photos(folder / "photos", count)
    settings = {"data.source": folder / "photos", "data.stream": "true", "model.name": "cnn"}

    def until_first_step(engine: str) -> float:
        began = time.monotonic()
        driver = start(folder, ONE_MEMBER | settings | {"resources.engine": engine})
        while "pretrain 0/" not in (screen := (folder / "screen.txt").read_text()):
            if driver.poll() is not None:
                sys.exit(screen)
            time.sleep(0.02)
        seconds = time.monotonic() - began
        driver.terminate()
        driver.wait()
        return seconds

    first = until_first_step("ray")
    print(f"{count:,} images, {size / 1e9:.1f} GB: prepared on Ray and begun in {first:.0f} s")
    for engine in ("ray", "local"):
        again = median(until_first_step(engine) for _ in range(3))
        print(f"  resumed on the {engine} engine in {again:.1f} s, which is {again / first:.1%}")
    began = time.monotonic()
    prepare(Experiment.load(folder / "run/experiment.toml"))
    again = time.monotonic() - began
    print(f"  checking the files and planning takes {again:.1f} s, which is {again / first:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=SIZES)
    parser.add_argument("--size", type=int, help="the smaller number of rows or images")
    options = parser.parse_args()
    size = options.size or SIZES[options.what]
    for rows in (size, 10 * size):
        with tempfile.TemporaryDirectory(prefix="streaming-") as folder:
            globals()[options.what](Path(folder), rows)
            sys.stdout.flush()


if __name__ == "__main__":
    main()
