"""Print multiswag's speed and memory against its baselines, as Markdown.

python -m benchmarks.speed [PART ...] [--rival PYTHON] [--cifar FOLDER]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks.speed.measure import BATCH, CIFAR_BATCHES, RANK, Figures

Contenders = dict[str, Callable[[], Figures]]

OURS, RECIPE, RIVAL = "Ours", "The recipe", "torch-uncertainty"
DEDICATED = "The recipe, with our process settings"
EXACT = "Ours in float32"
SPEED = "| Work | Against | Its time | Its peak | Our time | Our peak | Ratio | Target |"
MEMORY = "| Memory | Measured | Bound |"


class Failed(Exception):
    """A measurement's process ended with an error."""


class Bench:
    """`quick` shrinks every size, to show that the benchmarks run. Its figures mean nothing."""

    def __init__(self, rival: str | None, cifar: str | None, device: str, quick: bool) -> None:
        self.rival, self.cifar, self.device, self.quick = rival, cifar, device, quick
        self.sizes = {"train": self.size(50_000, 32), "test": self.size(10_000, 16)}
        self.sizes["draws"] = self.size(20, 2)
        self.refresh = self.size(2048, 16)
        self.failures = 0
        self._heading = ""

    def size(self, whole: int, quick: int) -> int:
        return quick if self.quick else whole

    def run(self, name: str, cores: int | None = 1, **options: Any) -> Figures:
        python = self.rival if name.startswith("rival.") else sys.executable
        command = [python, "-m", "benchmarks.speed.measure", json.dumps([name, cores, options])]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
        )
        if done.returncode:
            raise Failed(f"FAILED: {name}\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Print a failed measurement, and go on after the block."""
        try:
            yield
        except Failed as error:
            print(f"\n{error}", flush=True)
            self.failures += 1
            self.end_table()

    def end_table(self) -> None:
        self._heading = ""

    def baselines(self, function: str, **options: Any) -> Contenders:
        names = {RECIPE: "recipe"} | ({RIVAL: "rival"} if self.rival else {})
        return {
            label: partial(self.run, f"{name}.{function}", **options)
            for label, name in names.items()
        }

    def race(self, contenders: Contenders, rounds: int = 1) -> dict[str, Figures]:
        """They take turns, since a machine's speed drifts. Each one's median round counts."""
        found = [
            {label: run() for label, run in contenders.items()} for _ in range(self.size(rounds, 1))
        ]
        return {
            label: sorted((one[label] for one in found), key=itemgetter("seconds"))[len(found) // 2]
            for label in contenders
        }

    def row(self, heading: str, *cells: str) -> None:
        if heading != self._heading:
            print(f"\n{heading}\n|{' --- |' * (heading.count('|') - 1)}")
            self._heading = heading
        print("|", " | ".join(cells), "|", flush=True)

    def compare(
        self, work: str, ours: Figures, others: dict[str, Figures], target: float | None
    ) -> None:
        for label, other in others.items():
            ratio = other["seconds"] / ours["seconds"]
            least = {RIVAL: 1, DEDICATED: None, EXACT: None}.get(label, target)
            both = [(f"{one['seconds']:,.1f} s", f"{one['peak']:,.0f} MB") for one in (other, ours)]
            aim = f"{least:.3g}" if least else ""
            if least and ratio < least:
                aim += " (missed)"
            self.row(SPEED, work, label, *both[0], *both[1], f"**{ratio:.2f}**", aim)


def averaging(bench: Bench) -> None:
    measure = partial(bench.run, "ours.averaging", refresh=bench.refresh, **bench.sizes)
    whole = bench.race(bench.baselines("averaging", timed_draws=1, **bench.sizes))
    ours = measure(draws=(timed_draws := bench.size(4, 1)))
    ours["seconds"] *= bench.sizes["draws"] / timed_draws
    few = bench.baselines("averaging", **bench.sizes | {"train": bench.refresh, "timed_draws": 1})
    small = bench.race(few | {DEDICATED: partial(few[RECIPE], dedicated=True)})
    bench.compare("Model averaging", ours, whole, 8)
    bench.compare("The same, all with the small refresh set", ours, small, 1.5)
    bench.compare("Model averaging from `layer3`", measure(branchout="layer3"), whole, 20)


def branching(bench: Bench) -> None:
    rows, draws = bench.size(32, 2), bench.size(30, 3)
    network = {"network": "torchvision:resnet50", "size": bench.size(224, 64), "batch": 32}
    measure = partial(
        bench.run, "ours.averaging", train=rows, refresh=rows, test=2 * rows, **network
    )
    one, full = measure(draws=1), measure(draws=3)
    full["seconds"] += (full["seconds"] - one["seconds"]) * (draws - 3) / 2
    for point in ("layer4", "fc"):
        ours = measure(draws=draws, branchout=point)
        bench.compare(
            f"ResNet-50 from `{point}`", ours, {"Our full SWAG": full}, 0.8 * ours["allowed"]
        )


def training(bench: Bench) -> None:
    batches = bench.size(16, 1)
    contenders = bench.baselines("training", batches=batches)
    contenders[DEDICATED] = partial(contenders[RECIPE], dedicated=True)
    contenders[OURS] = partial(bench.run, "ours.training", batches=batches)
    contenders[EXACT] = partial(contenders[OURS], autocast=False)
    found = bench.race(contenders, rounds=3)
    bench.compare("An epoch of training", ours := found.pop(OURS), found, 1.7)
    bench.end_table()
    added = ours["collecting"] / (ours["seconds"] * 20 / CIFAR_BATCHES)
    print(f"\nA snapshot every 20 batches adds {added:.2%} to training. The target is under 2%.")


def stacking(bench: Bench) -> None:
    sizes = {"rows": 750, "epochs": bench.size(84, 2), "swag_epochs": bench.size(42, 2)}
    measure = partial(bench.run, "runs.tables", **sizes)
    contenders = bench.baselines("tables", members=20, timed_members=1, **sizes)
    contenders[DEDICATED] = partial(contenders[RECIPE], dedicated=True)
    contenders[OURS] = partial(measure, members=20, stack=20)
    contenders[alone := "Our own, one after another"] = partial(measure, members=2, stack=1)
    found = bench.race(contenders, rounds=3)
    found[alone]["seconds"] *= 10
    bench.compare("20 MLPs, stacked", found.pop(OURS), found, 8)


def tables(bench: Bench) -> None:
    steps = bench.size(3000, 2)
    for batch in (32, 128):
        measure = partial(bench.run, "tabular.step", batch=batch, steps=steps)
        ways = {OURS: True, "Not replayed": False}
        found = bench.race({name: partial(measure, replays=one) for name, one in ways.items()}, 3)
        bench.compare(f"{steps:,} steps of {batch} rows of a table", found.pop(OURS), found, 2)
    found = bench.run("tabular.one_row", rounds=bench.size(5, 1))
    bench.end_table()
    print(
        f"\n`predict` on one row takes {found['seconds'] / found['imports']:.2f} times as long as "
        "importing PyTorch and pandas. The target is 1.2."
    )


def analysis(bench: Bench) -> None:
    heading = "| Target | Members | Test rows | Training | Analysis |"
    few, many, rows = bench.size(4, 1), bench.size(40, 2), bench.size(10_000, 50)
    for classes in (0, bench.size(100, 3)):
        for members, test in ((few, rows), (many, rows), (few, 10 * rows)):
            sizes = {"members": members, "rows": bench.size(5000, 400), "test": test}
            found = bench.run("tabular.analysis", classes=classes, **sizes)
            times = (f"{found[part]:.1f} s" for part in ("training", "seconds"))
            target = f"{classes} classes" if classes else "A number"
            bench.row(heading, target, str(members), f"{test:,}", *times)


def workers(bench: Bench) -> None:
    sizes = {"epochs": bench.size(2, 1), "draws": bench.size(20, 1)}
    pair = [bench.run("runs.scaling", None, workers=count, **sizes) for count in (1, 2)]
    parts = {"training": "training", "evaluation": "evaluation", "whole": "both, with Ray's start"}
    for part, label in parts.items():
        one, two = (figures | {"seconds": figures[part]} for figures in pair)
        bench.compare(
            f"Two workers, {label}", two, {"One worker": one}, None if part == "whole" else 1.8
        )


def memory(bench: Bench) -> None:
    plain = bench.run("runs.member", None, method="deep_ensemble")
    for point in (None, "layer4"):
        found = bench.run("runs.member", None, method="multiswag", branchout=point)
        sampled = f" from `{point}`" if point else ""
        what = f"A ResNet-18 member{sampled}, beyond plain training"
        own, shared = (f"{found[kind] - plain[kind]:,.0f} MB" for kind in ("own", "shared"))
        bench.row(MEMORY, what, own, f"{found['allowed']:,.0f} MB")
        bench.row(MEMORY, "Beside that, pages of Ray's object store that it touched", shared, "")
    if bench.rival:
        plain, theirs = (bench.run("rival.member", snapshots=n)["peak"] for n in (0, RANK + 10))
        bench.row(MEMORY, f"{RIVAL}'s, beyond its plain training", f"{theirs - plain:,.0f} MB", "")

    rows = bench.size(10_000, 20)
    usual = {"train": 512, "refresh": 512, "test": rows, "draws": 3, "members": 1}
    measure = partial(bench.run, "ours.averaging", network="cnn", branchout="layer2")
    for change in ({}, {"draws": 30}, {"members": 10}, {"test": 10 * rows}):
        sizes = usual | change
        what = "An evaluator: {members} member(s), {draws} draws, {test:,} images".format(**sizes)
        bench.row(MEMORY, what, f"{measure(**sizes)['peak']:,.0f} MB", "")


def fidelity(bench: Bench) -> None:
    if not bench.cifar:
        print("\nThe NLL is not checked: that needs --cifar.")
    sizes = {"epochs": bench.size(3, 1), "swag_epochs": 1, "draws": bench.size(5, 2)}
    for seed in range(2) if bench.cifar else ():
        found = bench.run(
            "fidelity.member", source=bench.cifar, seed=seed, refresh=bench.refresh, **sizes
        )
        cells = f"{found['accuracy']:.1%}", f"{found['recipe']:.4f}", f"{found['ours']:.4f}"
        heading = "| Member | Accuracy | NLL, the recipe's refresh | NLL, ours | Difference |"
        bench.row(heading, str(seed), *cells, f"{found['ours'] / found['recipe'] - 1:+.2%}")


def gpu(bench: Bench) -> None:
    """Ten members of 300 epochs and 20 draws, scaled from one member's epoch and draws.

    Ours train in bfloat16, and the recipe in float32. Neither validates. Peaks are the GPU's.
    """
    measure = partial(bench.run, cores=None, device=bench.device)
    batches = bench.size(200, 1)
    their_epoch = measure("recipe.training", batches=batches)
    their_draws = measure("recipe.averaging", timed_draws=2, **bench.sizes)
    our_draws = measure("ours.averaging", refresh=bench.refresh, **bench.sizes)
    bench.compare("Model averaging", our_draws, {RECIPE: their_draws}, None)

    def whole(epoch: Figures, draws: Figures) -> Figures:
        seconds = 10 * (300 * epoch["seconds"] + draws["seconds"])
        return {"seconds": seconds, "peak": max(epoch["peak"], draws["peak"])}

    for stacked, how in ((1, "one after another"), (bench.size(10, 2), "stacked")):
        with bench.going_on():
            ours = whole(measure("ours.training", batches=batches, stacked=stacked), our_draws)
            others = {RECIPE: whole(their_epoch, their_draws)}
            bench.compare(f"Ten members, {how}, from training to scores", ours, others, 10)


def job(bench: Bench) -> None:
    """The commands on a short schedule, against the recipe for the same members, rows and draws.

    Ours include their start, such as cuDNN's trials; the recipe is timed warm, and scaled.
    """
    measure = partial(bench.run, cores=None, device=bench.device)
    sizes = {"members": bench.size(10, 2), "epochs": bench.size(8, 4), "draws": bench.size(20, 2)}
    sizes |= {"train": bench.size(100, 1) * BATCH, "test": bench.size(2048, 64)}
    theirs: Figures = {}
    with bench.going_on():
        theirs = measure("recipe.job", **sizes)

    def compare(work: str, ours: Figures, *parts: str) -> None:
        if theirs:
            recipe = theirs | {"seconds": sum(theirs[part] for part in parts)}
            bench.compare(work, ours, {RECIPE: recipe}, None)
        else:
            print(f"{work}: {ours['seconds']:,.1f} s", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        with bench.going_on():
            ours = measure("job.run", folder=folder, **sizes)
            compare("`run`", ours, "training", "drawing", "predicting")
            compare("Its training", ours | {"seconds": ours["training"]}, "training")
            compare("Its scores", ours | {"seconds": ours["evaluation"]}, "drawing", "predicting")
        for command, part in (("export", "drawing"), ("predict", "predicting")):
            with bench.going_on():
                compare(f"`{command}`", measure(f"job.{command}", folder=folder), part)


USUAL = (averaging, branching, stacking, tables, analysis, workers, training, fidelity)
PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part for part in (*USUAL, memory, gpu, job)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. The last 3 need naming.")
    parser.add_argument("--rival", help="The Python of an environment with torch-uncertainty.")
    parser.add_argument("--cifar", help="CIFAR-10 as train/CLASS and test/CLASS folders.")
    parser.add_argument("--device", default="cuda", help="For the parts gpu and job.")
    parser.add_argument("--quick", action="store_true", help=Bench.__doc__)
    given = parser.parse_args()
    for unknown in set(given.parts) - PARTS.keys():
        parser.error(f"'{unknown}' is not a part; choose from {', '.join(PARTS)}")
    rival, cifar = (path and str(Path(path).absolute()) for path in (given.rival, given.cifar))
    bench = Bench(rival, cifar, given.device, given.quick)
    for part in [PARTS[name] for name in given.parts] or USUAL:
        with bench.going_on():
            part(bench)
    sys.exit(bool(bench.failures))
