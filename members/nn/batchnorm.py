"""Recompute batch-norm statistics for averaged or sampled weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from members.errors import InputError
from members.nn.models import modules_of
from members.nn.transfer import constants


def batch_norms(model: nn.Module) -> Iterator[tuple[str, Any, bool]]:
    """Yield `(name, layer, is frozen)` for each layer that keeps running statistics."""
    modules = modules_of(model)
    for name, module in modules.items():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            # A layer without weights of its own follows the nearest container that has some.
            owner = name
            while owner and not list(modules[owner].parameters()):
                owner = owner.rpartition(".")[0]
            yield name, module, not any(p.requires_grad for p in modules[owner].parameters())


def check_refreshable(model: nn.Module) -> None:
    for name, module in modules_of(model).items():
        scripted = (
            isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name
        )
        if scripted and any(weight.requires_grad for weight in module.parameters()):
            raise InputError(
                f"TorchScript hides the batch norm '{name}', whose statistics must be refreshed: "
                "leave that part unscripted"
            )


@contextmanager
def refreshing(norms: Iterable[nn.Module]) -> Iterator[None]:
    """Set each layer's statistics to those of all the inputs that it sees inside the block.

    Meanwhile the layers normalise by the batch, as in training; the rest of the model keeps its
    mode, so dropout stays off. Batches may differ in size.
    """
    with ExitStack() as stack:
        for norm in norms:
            stack.enter_context(_PooledStatistics(norm).attached())
        yield


class _PooledStatistics:
    """Pools one layer's batches: the variance within them plus the variance between them."""

    def __init__(self, norm: Any) -> None:
        self.norm = norm
        self.precision = torch.promote_types(norm.running_mean.dtype, torch.float32)
        # Each batch's number of values, and its mean and unbiased variance as two rows.
        self.counts: list[int] = []
        self.batches: list[Tensor] = []

    @contextmanager
    def attached(self) -> Iterator[None]:
        norm = self.norm
        momentum, training = norm.momentum, norm.training
        # With momentum 1 the layer's buffers hold the last batch's statistics, at no extra cost.
        norm.momentum = 1.0
        try:
            with (
                norm.register_forward_pre_hook(self._before, with_kwargs=True),
                norm.register_forward_hook(self._after, with_kwargs=True),
            ):
                yield
            if self.counts:
                self._write()
        finally:
            norm.momentum, norm.training = momentum, training

    def _before(self, norm: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        # A batch with one value per channel has no variance, so use the statistics so far.
        norm.training = (*args, *kwargs.values())[0].numel() > norm.num_features
        if not norm.training and not self.counts:
            raise InputError(
                "batch norm cannot be refreshed on batches of one row: use larger ones"
            )
        if not self.counts:
            norm.reset_running_stats()
        elif not norm.training:
            self._write()

    def _after(
        self, norm: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any], _: Tensor
    ) -> None:
        values = (*args, *kwargs.values())[0]
        mean = norm.running_mean if norm.training else values.reshape(-1)
        self.counts.append(values.numel() // norm.num_features)
        self.batches.append(torch.stack([mean, norm.running_var]).to(self.precision))

    def _write(self) -> None:
        means, variances = torch.stack(self.batches, dim=1)
        counts = constants(self.counts, means.dtype, means.device)[:, None]
        total = sum(self.counts)
        mean = (means * counts).sum(dim=0) / total
        squares = (variances * (counts - 1) + (means - mean).square() * counts).sum(dim=0)
        self.norm.running_mean.copy_(mean)
        self.norm.running_var.copy_(squares / (total - 1))
        self.counts, self.batches = [total], [torch.stack([mean, squares / (total - 1)])]
