"""Choose a small table's weight decay by a pilot: a short cross-validation on its training rows.

No one value is safe. A weak prior makes a network overconfident on a noisy table, and a strong one
underfits a precise table.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.func import vmap

from members.data.batches import Vectors
from members.likelihoods import Likelihood
from members.networks.small import mlp
from members.nn.devices import one_thread
from members.nn.models import Batch, parameters_of
from members.seeds import global_seed, seeded_generator
from members.training.optimizers import TorchOptimizer
from members.training.schedules import hold_then_fall, spread
from members.training.trainer import Loss, Recipe, Trainer

# Precisions of a Gaussian prior on each weight. Weight decay is the precision divided by the rows.
PRECISIONS = (1, 2, 3, 5, 10, 20, 40, 80)
FOLDS, HELD_SHARE, SNAPSHOTS = 2, 0.25, 20


@one_thread()
def choose_precision(
    train: Vectors, likelihood: Likelihood, loss: Loss, steps: int, lr: float, seed: int
) -> int:
    """Return the precision whose `mlp`, trained with Adam, has the lowest NLL on held-out rows.

    The NLL is that of a mixture of snapshots from the last third of training, since a single
    network would favour a stronger prior than a mixture needs. A candidate that diverges loses.
    """
    held = max(int(HELD_SHARE * train.rows), 1)
    generator = seeded_generator(seed, "prior")
    order = train.shuffled(generator)
    folds = torch.stack([order.roll(fold * held) for fold in range(FOLDS)] * len(PRECISIONS))
    tested, kept = folds[:, :held], folds[:, held:]
    with global_seed(seed, "prior"):
        model = _Candidates(mlp(tuple(train.features.shape[1:]), likelihood.outputs))
    scored_rows = tested[:FOLDS].flatten()
    targets = train.targets[scored_rows]
    labelled = likelihood.labelled(targets)
    weights = 1 if train.weights is None else train.weights[scored_rows[labelled.nonzero()[:, 0]]]
    late = range(2 * steps // 3, steps)

    def schedule(done: float) -> float:
        return hold_then_fall(round(done * steps) / max(late.start, 1), lr=lr, final_lr=lr / 2)

    @torch.no_grad()
    def held_out_log_probs() -> Tensor:
        outputs = model(train.features[tested]).view(len(PRECISIONS), FOLDS * held, -1)
        return likelihood.predict(outputs).log_prob(targets.expand(len(outputs), *targets.shape))[
            :, labelled
        ]

    def total_loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return vmap(loss)(outputs, targets).sum()

    batches, recipe = _FoldBatches(train, kept, steps, generator), Recipe(1, schedule, slack=None)
    optimizer = _CandidateAdam(model, rows=kept.shape[1])
    trainer = Trainer(model, batches, recipe, seed, loss=total_loss, optimizer=optimizer)  # type: ignore[arg-type]
    scored = spread(late, SNAPSHOTS)
    log_probs = [held_out_log_probs() for step, _ in enumerate(trainer.steps()) if step in scored]
    mixed = (weights * torch.stack(log_probs).logsumexp(dim=0)).sum(dim=1)
    return PRECISIONS[int(mixed.nan_to_num(-torch.inf).argmax())]


class _Candidates(nn.Module):
    """Copies of an `mlp`, one for each precision and fold, along a leading dimension."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        linear = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        self.layers = [
            [
                nn.Parameter(t.repeat(len(PRECISIONS) * FOLDS, 1, 1))
                for t in (one.weight.T, one.bias)
            ]
            for one in linear
        ]
        self.weights = nn.ParameterList(weight for layer in self.layers for weight in layer)

    def forward(self, inputs: Tensor) -> Tensor:
        for depth, (weight, bias) in enumerate(self.layers):
            inputs = torch.bmm(inputs.relu_() if depth else inputs, weight).add_(bias)
        return inputs


@dataclass(frozen=True)
class _FoldBatches:
    """A single epoch of `steps` batches for each copy, drawn with replacement from its `rows`."""

    train: Vectors
    rows: Tensor
    steps: int
    generator: torch.Generator

    def __len__(self) -> int:
        return self.steps

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        size, weights = self.train.batch_size, self.train.weights
        chances = None if weights is None else weights[self.rows]
        for _ in range(start, self.steps):
            if chances is None:
                rows = self.rows[
                    :, torch.randint(self.rows.shape[1], (size,), generator=self.generator)
                ]
            else:  # Copies of a fold share their rows, so that only the precision tells them apart.
                drawn = chances[:FOLDS].multinomial(size, True, generator=self.generator)
                rows = self.rows.gather(1, drawn.repeat(len(PRECISIONS), 1))
            yield self.train.features[rows], self.train.targets[rows]


class _CandidateAdam(TorchOptimizer):
    """Adam that clips each copy's gradient to norm 1, and then adds that copy's weight decay."""

    def __init__(self, model: _Candidates, rows: int) -> None:
        super().__init__(parameters_of(model), "adam", 0.9, 0.0, fused=True)
        self.decay = torch.tensor(PRECISIONS).repeat_interleave(FOLDS).view(-1, 1, 1) / rows

    @torch.no_grad()
    def step(self, lr: float, step: int) -> None:
        pairs = [(w, w.grad) for w in self.weights.values() if w.grad is not None]
        norms = [torch.linalg.vector_norm(g, dim=(1, 2), keepdim=True) for _, g in pairs]
        divisors = torch.linalg.vector_norm(torch.stack(norms), dim=0).clamp_min(1)
        for weight, gradient in pairs:
            gradient.div_(divisors).addcmul_(weight, self.decay)
        super().step(lr, step)
