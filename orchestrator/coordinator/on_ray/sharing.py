"""Share a cluster equally among the drivers on it. Each posts what it wants in Ray's store."""

import heapq
import json
import secrets
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from ray.experimental import internal_kv

# A claim lasts this long after its driver last wanted as much, so that neither the gaps between
# a run's tasks nor a driver's death move workers back and forth.
CLAIM_SECONDS = 30.0
_NAMESPACE = "multiswag-claims-1"


@dataclass(frozen=True)
class Claim:
    """A driver's wish for `workers`, which are of use only in groups of `size`.

    `slots` says how many workers fit on each node, by its id.
    """

    began: float
    cpus: float
    gpus: float
    workers: int
    slots: Mapping[str, int]
    size: int = 1


def fair_share(mine: Claim, others: Sequence[Claim], total: float) -> int:
    """Return my number of workers under max-min fairness.

    A tie goes to the smaller group, which may leave no room for a larger, and then to the earlier.
    `total` is what my nodes have of the resource that is shared out: GPUs if I use any, else CPUs.
    Another driver is expected to fill the nodes that I cannot use first.
    """
    turns, share = [], 0
    for at, one in enumerate([mine, *others]):
        here = sum(count for node, count in one.slots.items() if mine.slots.get(node))
        wanted = min(one.workers - (sum(one.slots.values()) - here), here)
        if wanted >= one.size and (each := one.gpus if mine.gpus else one.cpus):
            turns.append((0.0, each * one.size, one.began, at, wanted // one.size))
    heapq.heapify(turns)
    while turns:
        held, each, began, at, wanted = heapq.heappop(turns)
        if each <= total + 1e-9:
            total, share = total - each, share + mine.size * (at == 0)
            if wanted > 1:
                heapq.heappush(turns, (held + each, each, began, at, wanted - 1))
    return share


class Claims:
    """This driver's claim, and those of the others."""

    def __init__(self) -> None:
        self.began, self._key = time.time(), secrets.token_hex(8).encode()
        self._wishes: deque[tuple[float, int]] = deque()

    def lately(self, wanted: int) -> int:
        """Note the number of workers that is wanted now, and return the most wanted of late."""
        now, wishes = time.monotonic(), self._wishes
        while wishes and wishes[-1][1] <= wanted:
            wishes.pop()
        wishes.append((now, wanted))
        while now - wishes[0][0] > CLAIM_SECONDS:
            wishes.popleft()
        return wishes[0][1]

    def exchange(self, mine: Claim) -> list[Claim]:
        """Post my claim, and return the others that are fresh."""
        posted = json.dumps([time.time(), asdict(mine)])
        internal_kv._internal_kv_put(self._key, posted, namespace=_NAMESPACE)
        others = []
        for key in set(internal_kv._internal_kv_list("", namespace=_NAMESPACE)) - {self._key}:
            if found := internal_kv._internal_kv_get(key, namespace=_NAMESPACE):
                when, claim = json.loads(found)
                if time.time() - when < CLAIM_SECONDS:
                    others.append(Claim(**claim))
                else:
                    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
        return others

    def withdraw(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)
