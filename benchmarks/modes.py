"""How many of 25 Gaussians four chains of cSGLD, and of SGLD, find.

python -m benchmarks.modes [--seeds 5]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from members.seeds import global_seed
from members.training.schedules import Cycles, Schedule, power_decay
from members.training.sgmcmc import SGMCMC, Langevin

LINE = torch.tensor([-4.0, -2, 0, 2, 4])
VARIANCE, STEPS, CHAINS = 0.03, 50_000, 4
# The first quarter of each cycle explores.
CYCLES = Cycles(STEPS, 30, sampling=0.75)
SAMPLERS: dict[str, tuple[Schedule, Callable[[int], bool] | None]] = {
    "cSGLD": (partial(CYCLES.cosine, lr=0.07), CYCLES.is_sampling),
    "SGLD": (partial(power_decay, lr=0.043, offset=1 / STEPS), None),
}


def gradient(points: Tensor) -> Tensor:
    """Of minus the log density. The grid's mixture is the product of one for each coordinate."""
    gaps = (points[..., None] - LINE) / VARIANCE
    return ((-VARIANCE / 2 * gaps.square()).softmax(-1) * gaps).sum(-1)


def modes_covered(sampler: str, seed: int) -> int:
    """A mode counts with over 100 samples within 0.25 of it."""
    (schedule, sampling), samples = SAMPLERS[sampler], []
    with global_seed(seed, sampler):
        points = torch.randn(CHAINS, 2)
        diffusion = SGMCMC({"points": points}, Langevin(friction=1, temperature=1, noisy=sampling))
        for step in range(STEPS):
            points.grad = gradient(points)
            diffusion.step(schedule(step / STEPS), step)
            if not sampling or sampling(step):
                samples.append(points.clone())
    near = torch.cdist(torch.cat(samples), torch.cartesian_prod(LINE, LINE)) < 0.25
    return int((near.sum(0) > 100).sum())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    torch.set_num_threads(1)
    for name in SAMPLERS:
        print(name, *(modes_covered(name, seed) for seed in seeds))
