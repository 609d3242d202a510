"""Peak memory at one size of input and at ten times that: streamed images, and `predict`.

python -m benchmarks.memory
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

QUICK = ("ensemble.members=1", "evaluate.samples=3")
IMAGES = (
    *("data.stream=true", "data.image_size=128", "model.name=cnn", "train.batch_size=32"),
    *("train.epochs=1", "swag.epochs=1", "swag.snapshot_every=10", "swag.branchout=fc"),
    *("evaluate.bn_examples=256", "evaluate.shifts=[]", "ensemble.methods=['multiswag']"),
    *("resources.workers=1", "resources.cpus_per_member=2", "evaluate.batch_size=32"),
)


def measure(what: str, size: int, *arguments: object) -> None:
    """The largest sum of the proportional set sizes of the command and all that it starts."""
    command = [Path(sys.executable).with_name("multiswag"), *map(str, arguments)]
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as screen:
        driver = psutil.Popen(command, stdout=screen, stderr=subprocess.STDOUT)
        while driver.poll() is None:
            with suppress(psutil.Error):
                family = [driver, *driver.children(recursive=True)]
                peak = max(peak, sum(one.memory_full_info().pss for one in family))
            time.sleep(0.5)
        screen.seek(0)
        if driver.returncode:
            sys.exit(screen.read())
    print(f"{what:22} {size:9,} {peak / 1e6:8,.0f} {time.monotonic() - start:8.0f}", flush=True)


def write_images(root: Path, count: int) -> Path:
    generator = np.random.default_rng(0)
    for number in range(count):
        (folder := root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        coarse = generator.integers(128, size=(6, 8, 3), dtype=np.uint8) + 100 * (number % 2)
        Image.fromarray(coarse).resize((200, 150)).save(folder / f"{number}.jpg")
    return root


def write_table(path: Path, rows: int) -> Path:
    """Friedman's first problem, with noise of deviation 1, and a column of text."""
    generator = np.random.default_rng(0)
    x, group = generator.random((10, rows)), generator.integers(4, size=rows)
    y = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4] + group
    table = pd.DataFrame(x.T).add_prefix("x").assign(group=np.array(list("abcd"))[group])
    table.assign(y=generator.normal(y)).round(4).to_csv(path, index=False)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=100_000)
    arguments = parser.parse_args()
    print(f"{'':22} {'inputs':>9} {'peak MB':>8} {'seconds':>8}")
    with tempfile.TemporaryDirectory(prefix="memory-") as folder:
        for times in (1, 10):
            root = Path(folder, str(times))
            root.mkdir()
            (experiment := root / "experiment.toml").touch()
            images, rows = times * arguments.images, times * arguments.rows
            for kind, size, source, sets in (
                ("images", images, write_images(root / "images", images), (*QUICK, *IMAGES)),
                ("table", rows, write_table(root / "table.csv", rows), ()),
            ):
                run, model = root / f"{kind}-run", root / f"{kind}-model"
                options = [f"--set={one}" for one in (f"data.source={source}", *sets)]
                measure(f"run, {kind}", size, "run", experiment, "--out", run, *options)
                measure(f"export, {kind}", size, "export", run, "--out", model)
                measure(f"predict, {kind}", size, "predict", model, source, "--out", root / "p.csv")
            last = pd.read_csv(root / "table-run/results.csv").query("members == 4")
            print(last.pivot(index="method", columns="metric", values="value")[["nll", "rmse"]])


if __name__ == "__main__":
    main()
