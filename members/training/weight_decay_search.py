"""Choose a small table's weight decay on its training rows, by a trial of stacked networks.

No one value is safe. A network that learns its noise grows far too sure of a noisy table under a
weak prior, and a strong one blurs a precise table.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import vmap

from members.data.batches import Vectors
from members.likelihoods import Likelihood
from members.networks.small import mlp
from members.nn.devices import one_thread
from members.seeds import global_seed, seeded_generator
from members.training.optimizers import TorchOptimizer
from members.training.schedules import hold_then_fall, spread

# Precisions of a Gaussian prior on each weight. Weight decay is the precision over the rows.
PRECISIONS = (1, 2, 3, 5, 10, 20, 40, 80)
FOLDS, HELD_SHARE, SNAPSHOTS = 2, 0.25, 20


@one_thread()
def choose_precision(
    train: Vectors,
    likelihood: Likelihood,
    loss: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    lr: float,
    seed: int,
) -> int:
    """The one whose `mlp`, trained with Adam, has the lowest NLL on the rows held out from it.

    Snapshots from the last third are mixed, since one network alone would ask for a stronger prior
    than a mixture needs.
    """
    held = max(int(HELD_SHARE * train.rows), 1)
    generator = seeded_generator(seed, "prior")
    order = torch.randperm(train.rows, generator=generator)
    folds = torch.stack([order.roll(fold * held) for fold in range(FOLDS)])
    tested, kept = folds[:, :held], folds[:, held:]
    with global_seed(seed, "prior"):
        network = mlp(tuple(train.features.shape[1:]), likelihood.outputs)
    stack = _Stack(network, (len(PRECISIONS), FOLDS))
    decay = torch.tensor(PRECISIONS).view(-1, 1, 1, 1) / kept.shape[1]
    descent = TorchOptimizer(stack.weights, "adam", 0.9, 0.0, fused=True)
    each_loss, tail = vmap(vmap(loss), in_dims=(0, None)), range(2 * steps // 3, steps)
    scored = spread(tail, SNAPSHOTS)
    truth = train.targets[tested.flatten()].expand(len(PRECISIONS), -1)
    log_probs = []
    for step in range(steps):
        rows = kept[:, torch.randint(kept.shape[1], (train.batch_size,), generator=generator)]
        each_loss(stack(train.features[rows]), train.targets[rows]).sum().backward()
        stack.clip_and_decay(decay)
        descent.step(hold_then_fall(step / max(tail.start, 1), lr=lr, final_lr=lr / 2))
        if step in scored:
            with torch.no_grad():
                outputs = stack(train.features[tested]).flatten(1, 2)
            log_probs.append(likelihood.predict(outputs).log_prob(truth))
    mixed = torch.stack(log_probs).logsumexp(dim=0).sum(dim=1)
    return PRECISIONS[int(mixed.nan_to_num(-torch.inf).argmax())]


class _Stack:
    """Copies of a network of linear layers and ReLUs, along two leading dimensions."""

    def __init__(self, network: nn.Module, copies: tuple[int, int]) -> None:
        linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        self.layers = [
            [t.detach().repeat(*copies, 1, 1).requires_grad_() for t in (one.weight.T, one.bias)]
            for one in linear
        ]
        self.weights = {str(n): w for n, w in enumerate(w for layer in self.layers for w in layer)}

    def __call__(self, inputs: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(self.layers):
            inputs = (inputs.relu() if depth else inputs) @ weight + bias
        return inputs

    @torch.no_grad()
    def clip_and_decay(self, decay: Tensor) -> None:
        """Each copy's gradient is clipped to norm 1 on its own."""
        pairs = [(w, w.grad) for w in self.weights.values() if w.grad is not None]
        norms = torch.stack([g.norm(dim=(2, 3), keepdim=True) for _, g in pairs]).norm(dim=0)
        for weight, gradient in pairs:
            gradient.div_(norms.clamp_min(1)).addcmul_(weight, decay)
