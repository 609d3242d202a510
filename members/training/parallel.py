"""Several processes that train one network, each on its part of every batch."""

from typing import Any

from torch import Tensor, distributed, nn

from members.nn.models import Batch, tensors_in, with_rows


class Peers:
    """This process's place in a `torch.distributed` group."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank = distributed.get_rank(group)
        self.size = distributed.get_world_size(group)
        self.leads = self.rank == 0

    def wrap(self, model: nn.Module) -> nn.Module:
        """Gradients are averaged. Every peer gets the leader's buffers.

        Looking for unused parameters also fixes the order of the sums, which would otherwise
        change after a process's first step, and so differ in a resumed run.
        """
        return nn.parallel.DistributedDataParallel(
            model, process_group=self.group, find_unused_parameters=True
        )

    def part(self, batch: Batch) -> tuple[Batch, float]:
        """This peer's rows, and the weight that makes the peers' mean loss the batch's.

        Batch norm needs two rows, so every peer takes the whole of a batch too small to share.
        """
        rows = len(tensors_in(batch)[0])
        if rows < 2 * self.size:
            return batch, 1.0
        mine = slice(self.rank, None, self.size)
        return with_rows(batch, mine), len(range(rows)[mine]) * self.size / rows

    def mean(self, value: Tensor) -> Tensor:
        total = value.clone()
        distributed.all_reduce(total, group=self.group)
        return total / self.size
