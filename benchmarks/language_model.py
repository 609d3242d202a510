"""Score the example's LSTM on a tenth of WikiText-2's test text, and on all of it.

python -m benchmarks.language_model WIKITEXT OUT

The members are trained once. Each step prints the peak memory of its processes, which needs Linux.
"""

import argparse
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import tomli_w

from examples.language_model import MASKED, experiment_on, text
from multiswag import Experiment


def measure(command: str, experiment: Experiment, out: Path) -> None:
    """Run a command. Print each process's most resident memory, and the most of all together."""
    settings = experiment.model_dump(exclude_unset=True, exclude_none=True)
    (file := out.with_suffix(".toml")).write_text(tomli_w.dumps(settings))
    program = Path(sys.executable).with_name("multiswag")
    start, together, peaks, names = time.monotonic(), 0, {}, {}
    with tempfile.TemporaryFile("w+") as screen:
        driver = psutil.Popen([program, command, file, "--out", out], stdout=screen, stderr=screen)
        while driver.poll() is None:
            shares = 0
            with suppress(psutil.Error):
                for one in [driver, *driver.children(recursive=True)]:
                    with suppress(psutil.Error, OSError, IndexError):
                        status = Path(f"/proc/{one.pid}/status").read_text()
                        peaks[one.pid] = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])
                        names[one.pid] = "driver" if one is driver else one.name()
                        shares += one.memory_full_info().pss  # Shared pages count once.
            together = max(together, shares)
            time.sleep(2)
        screen.seek(0)
        if driver.returncode:
            sys.exit(screen.read())
    print(f"  {time.monotonic() - start:,.0f} seconds. Peak memory in MB:")
    for process in sorted(peaks, key=peaks.__getitem__, reverse=True):
        print(f"  {peaks[process] / 1e6:8,.0f}  {names[process]}")
    print(f"  {together / 1e6:8,.0f}  all at once", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="WIKITEXT")
    parser.add_argument("out", type=Path, help="a folder for the runs, which resume")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    root, out = arguments.text.resolve(), arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    experiment = experiment_on(root).override({"resources.workers": 1}).override(arguments.set)
    parts = text(root)
    windows, targets = len(parts["test"]), parts["test"].tensors[1]
    print(f"{len(parts['classes']):,} words; {int((targets != MASKED).sum()):,} test tokens")

    print("Training", flush=True)
    # With a scale, this step chooses nothing. The scored runs choose theirs on validation rows.
    changes: dict[str, Any] = {"data.test_examples": 1, "swag.scale": 0.5}
    measure("train", experiment.override(changes), out / "trained")
    for name, count in (("tenth", max(windows // 10, 1)), ("all", windows)):
        print(f"Scoring {count:,} of {windows:,} windows", flush=True)
        changes = {"data.test_examples": count, "reuse": [str(out / "trained")]}
        measure("run", experiment.override(changes), out / name)
        results = pd.read_csv(out / name / "results.csv").query("members == members.max()")
        scores = results.pivot(index="method", columns="metric", values="value")
        scores["perplexity"] = np.exp(scores["nll"])
        print(scores[["perplexity", "conformal_coverage"]].round(3))


if __name__ == "__main__":
    main()
