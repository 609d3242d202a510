"""Data parallelism: several processes train one network, each on its part of every batch."""

from typing import Any

from torch import Tensor, distributed, nn

from members.nn.models import Batch, tensors_in, with_rows


class DataParallelRank:
    """This process's rank in a `torch.distributed` group. Rank 0 `leads`."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank = distributed.get_rank(group)
        self.size = distributed.get_world_size(group)
        self.leads = self.rank == 0

    def wrap(self, model: nn.Module) -> nn.Module:
        """Wrap the model in `DistributedDataParallel`.

        `find_unused_parameters` also fixes the order in which gradients are summed. Otherwise it
        would change after a process's first step, and a resumed run would round differently.
        """
        return nn.parallel.DistributedDataParallel(
            model, process_group=self.group, find_unused_parameters=True
        )

    def part(self, batch: Batch) -> tuple[Batch, float]:
        """Return this rank's rows, and a loss weight that makes the mean over ranks the batch's.

        Batch norm needs two rows, so a batch too small to divide goes whole to every rank.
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
