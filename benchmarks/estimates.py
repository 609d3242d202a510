"""`multiswag estimate` against the real thing, for images, a table, a search and a study.

python -m benchmarks.estimates [CASE ...] [--ray] [--set KEY=VALUE]

On the local engine it compares CPU time, which other programs on the machine do not change. With
--ray it compares wall time and the disk alone, and needs an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomli_w

TABLE = {"source": "table.csv", "target": "y"}
CASES = {
    "images": {
        "data": {"source": "digits"},
        "model": {"name": "preresnet8"},
        "train": {"epochs": 12},
        "swag": {"epochs": 6, "rank": 5},
        "ensemble": {"members": 2},
        "evaluate": {"samples": 10, "surface_points": 0, "branchouts": []},
    },
    "shifts": {
        "data": {"source": "digits", "image_size": 32, "train_examples": 512},
        "model": {"name": "preresnet8"},
        "train": {"epochs": 2},
        "swag": {"epochs": 2, "lr": 0.01, "scale": 0.5, "branchout": "layer3"},
        "ensemble": {"members": 2},
        "evaluate": {"samples": 10, "shifts": ["gaussian_blur", "jpeg"], "severities": [1, 3, 5]},
    },
    "table": {"data": TABLE, "ensemble": {"members": 2}},
    "search": {
        "data": {"source": "digits"},
        "model": {"name": "cnn"},
        "train": {"epochs": 10},
        "swag": {"epochs": 8},
        "evaluate": {"samples": 5},
        "tune": {"lr": [0.01, 0.03], "rank": [2, 8], "space": {"train.weight_decay": [1e-4, 1e-3]}},
    },
    "study": {
        "data": TABLE,
        "model": {"name": "mlp"},
        "train": {"epochs": 60, "weight_decay": 0.001},
        "ensemble": {"members": 2},
        "evaluate": {"calibration_rows": 0, "surface_points": 0, "branchouts": []},
        "study": {"seeds": 2, "grid": {"swag.lr": [0.001, 0.003]}},
    },
}
COMMANDS = {"run": "run", "search": "tune", "study": "study"}
# The same command line, with a clock that counts CPU time.
ON_CPU_TIME = """import time
time.perf_counter = time.process_time
from orchestrator.cli import main
main()"""
PLAIN = "from orchestrator.cli import main; main()"


def write_table(path: Path) -> None:
    """Friedman's first problem."""
    import pandas as pd
    from sklearn.datasets import make_friedman1

    inputs, targets = make_friedman1(1500, noise=1, random_state=0)
    pd.DataFrame(inputs).add_prefix("x").assign(y=targets).to_csv(path, index=False)


def measured(program: str, on_ray: bool, *arguments: object) -> tuple[str, float, int]:
    """Return a command's output, its seconds, and its peak memory in bytes on Linux."""
    start, command = time.monotonic(), [sys.executable, "-c", program, *map(str, arguments)]
    environment = os.environ | {"MULTISWAG_QUIET": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed")
    seconds = time.monotonic() - start if on_ray else usage.ru_utime + usage.ru_stime
    return output, seconds, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--set", action="append", default=[], help="as for multiswag run")
    options = parser.parse_args()
    sets = [f"--set=resources.engine={'ray' if options.ray else 'local'}"]
    sets += [f"--set={one}" for one in options.set]
    print("Estimate / reality, and the seconds of estimating")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            write_table(Path(scratch, "table.csv"))
            (file := Path(scratch, "case.toml")).write_text(tomli_w.dumps(CASES[name]))
            program, out = PLAIN if options.ray else ON_CPU_TIME, Path(scratch, "out")
            text, spent, _ = measured(program, options.ray, "estimate", file, "--json", *sets)
            found = json.loads(text)
            command = COMMANDS[found["kind"]], file, "--out", out, *sets
            _, seconds, memory = measured(PLAIN, options.ray, *command)
            disk = sum(one.stat().st_size for one in out.rglob("*") if one.is_file())
        pairs = {
            "s": (found["seconds"], seconds),
            "MB of disk": (found["disk_bytes"] / 1e6, disk / 1e6),
        }
        if not options.ray:
            pairs["MB of memory"] = found["worker_memory_bytes"] / 1e6, memory / 1e6
        ratios = (f"{a:,.1f} / {b:,.1f} {unit} = {a / b:.2f}" for unit, (a, b) in pairs.items())
        print(f"{name}: {'; '.join(ratios)}; in {spent:.0f} s\n  {found['parts']}", flush=True)


if __name__ == "__main__":
    main()
