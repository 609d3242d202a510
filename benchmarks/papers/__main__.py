"""Run one of the papers' comparisons and print its table. The same command again resumes."""

import argparse
from pathlib import Path

from benchmarks.papers import branchouts, ensembles, presets, samplers
from multiswag import Experiment
from orchestrator.distributed.cluster.runtime import ray_session

# Each has an experiment file of its name.
ON_IMAGES = {
    "cifar": ensembles,
    "fashion": ensembles,
    "branchouts": branchouts,
    "samplers": samplers,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("part", choices=[*ON_IMAGES, "presets"])
    parser.add_argument("--set", action="append", default=[], help="a setting")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    given = parser.parse_args()
    out = given.out.resolve() / given.part
    with ray_session():
        if given.part == "presets":
            table = presets.measure(given.set, out)
        else:
            experiment = Experiment.load(Path(__file__).with_name(f"{given.part}.toml"), given.set)
            table = ON_IMAGES[given.part].measure(experiment, out)
    print(table.to_string(float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
