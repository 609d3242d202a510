"""MultiSWAG (Wilson and Izmailov, 2020): an equally weighted mixture of SWAG posteriors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from members.ambient import default_device
from members.data.loaders import inputs_of
from members.errors import InputError
from members.files import Readable
from members.inference.draws import average_draws
from members.likelihoods import LIKELIHOODS, TaskKind
from members.likelihoods.averaging import Average
from members.nn.inputs import feeding
from members.nn.models import Batch, Inputs, check_sized, device_of, unwrap
from members.nn.outputs import check_classes_last, check_if_flat
from members.posteriors.posterior import Posterior, check_fits
from members.seeds import global_seed


class Mixture:
    """A mixture of posteriors. Those that are given as paths are loaded one at a time."""

    def __init__(self, posteriors: Iterable[Posterior | str | PathLike[str] | Readable]) -> None:
        if isinstance(posteriors, Posterior | str | PathLike):
            raise InputError("a mixture takes a list of posteriors or of paths, not a single one")
        self._members = list(posteriors)
        if not self._members:
            raise InputError("a mixture needs at least one posterior")

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Posterior:
        member = self._members[index]
        return member if isinstance(member, Posterior) else Posterior.load(member)

    def __iter__(self) -> Iterator[Posterior]:
        return (self[index] for index in range(len(self)))

    def log_prob(self, weights: Mapping[str, Tensor], scale: float | None = None) -> Tensor:
        """The log of the mean of the members' densities."""
        densities = torch.stack([member.log_prob(weights, scale) for member in self])
        return densities.logsumexp(dim=0) - math.log(len(self))

    def predict(
        self,
        model: nn.Module,
        inputs: Inputs,
        samples: int = 30,
        bn_data: Iterable[Batch] | None = None,
        seed: int = 0,
        *,
        scale: float | None = None,
        batch_size: int | None = None,
        task: TaskKind = "classification",
    ) -> Any:
        """Average the predictions of `samples` draws from each member.

        `model` sets the architecture and device, and is left unchanged. `inputs` is a tensor, a
        tuple or a dict of keyword arguments; arrays and lists of numbers become tensors. It passes
        in one piece unless `batch_size` cuts it along the first dimension. A model with batch norm
        needs `bn_data`: `(inputs, targets)` batches of training data. The model returns logits,
        with the classes last, and the result is a `Prediction`; or, for regression, what
        `gaussian_loss` takes, and the result is a `RegressionPrediction`. For "multilabel" it
        returns a logit for each label, and the result's `mean` is the probability of each.

        `inputs` may also be a `DataLoader` of inputs, or of `(inputs, targets)`. It is read once,
        into memory. The rows come in its dataset's order, even with `shuffle`, `drop_last` or
        one of PyTorch's random samplers. Any other sampler decides their order itself.

        A 16-bit model runs as a copy in float32, since rounding would look like uncertainty.
        """
        if task not in tuple(LIKELIHOODS):
            raise InputError(f"task must be one of {tuple(LIKELIHOODS)}; got {task!r}")
        if not isinstance(samples, Integral) or samples < 1:
            raise InputError(f"samples must be a whole number, 1 or more; got {samples!r}")
        if not isinstance(seed, Integral):
            raise InputError(f"seed must be a whole number; got {seed!r}")
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise InputError(
                f"model must be an nn.Module with parameters; got a {type(model).__name__}"
            )
        check_sized(model)
        if isinstance(bn_data, Iterator):
            bn_data = list(bn_data)
        parts = inputs_of(inputs, seed) if isinstance(inputs, DataLoader) else [inputs]
        likelihood = LIKELIHOODS[task]()
        average = Average()
        checked: dict[str, int] = {}
        with _running(model), feeding(unwrap(model), parts, batch_size, widen=True) as batches:
            for index, member in enumerate(self):
                check_fits(member, model, known=checked)
                checked |= member.base
                seeds = member.draw_keys(seed, index, range(samples if member.variance else 1))
                # Some networks are random even in evaluation mode.
                with global_seed(seed, "forward", index, device=device_of(model)):
                    found = average_draws(
                        model, member, batches, seeds, scale, bn_data, likelihood=likelihood
                    )
                if index == 0 and found.aleatoric.ndim > 1 and task != "multilabel":
                    check_classes_last(unwrap(model), batches[0])
                if index == 0 and found.discrete:
                    check_if_flat(model, batches[0], found.mean)
                average.add(found)
            precision = torch.promote_types(next(model.parameters()).dtype, torch.float32)
            return average.result().to(precision)


@contextmanager
def _running(model: nn.Module) -> Iterator[None]:
    """Set the device and inference mode, but keep the default dtype, which `model` may rely on."""
    # Weights that were made in inference mode can be set only there.
    inference = torch.is_inference_mode_enabled() or any(
        w.is_inference() for w in model.parameters()
    )
    with default_device(device_of(model)), torch.inference_mode(inference):
        try:
            yield
        finally:
            # Otherwise the caller's autocast would keep its copy of the last draw's weights.
            torch.clear_autocast_cache()
