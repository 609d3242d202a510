"""Random streams named by their purpose, so that no result depends on the order of work."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from members.ambient import in_turn


def derive_seed(*path: int | str) -> int:
    """Return a 63-bit seed for a path such as `(seed, "draw", member, draw)`."""
    digest = hashlib.blake2b("/".join(map(str, path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def draw_seeds(seed: int, member: int, draws: range) -> list[int]:
    """Return a seed for each draw, which does not depend on how draws are divided among workers."""
    return [derive_seed(seed, "draw", member, draw) for draw in draws]


def seeded_generator(*path: int | str) -> torch.Generator:
    """Return a CPU generator with the seed of that path."""
    return torch.Generator().manual_seed(derive_seed(*path))


@contextmanager
def global_seed(
    *path: int | str, device: torch.device | None = None, alone: bool = True
) -> Iterator[None]:
    """Seed PyTorch's global generators inside the block, and restore their state afterwards.

    Other threads wait to seed them. A block that may itself wait for threads must not run `alone`.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with in_turn("seeding") if alone else nullcontext(), torch.random.fork_rng(devices=gpus):
        seed = derive_seed(*path)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index or 0].manual_seed(seed)
        yield


@contextmanager
def seeded(
    *path: int | str, device: torch.device | None = None, alone: bool = True
) -> Iterator[None]:
    """Like `global_seed`, and also seed Python's and NumPy's generators, for users' code."""
    with global_seed(*path, device=device, alone=alone):
        states = random.getstate(), np.random.get_state()
        random.seed(derive_seed(*path))
        np.random.seed(derive_seed(*path) % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
