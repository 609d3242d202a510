"""Mean-field variational inference, as in Bayes by Backprop (Blundell et al., 2015).

Each member gets a Gaussian q = N(μ, diag σ²) over its weights, which starts at the pretrained ones.
With N training targets and the prior p = N(0, I / λ), the phase maximises

    ELBO = E_q [Σₙ log p(yₙ | xₙ, θ)] − KL(q ‖ p),    KL = Σᵢ (λ (μᵢ² + σᵢ²) − log λσᵢ² − 1) / 2

Each step draws θ = μ + σ ⊙ ε. If g is the gradient of the batch's mean loss at θ, then −ELBO / N
has the gradients

    g + λ μ / N  for μ,    and    g ⊙ σ ⊙ ε + (λ σ² − 1) / N  for log σ.

So λ / N is the weight decay.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from members.errors import DivergedError, InputError
from members.files import Tensors
from members.nn.batchnorm import batch_norms
from members.posteriors.posterior import Posterior
from members.posteriors.stored import StoredPosterior
from members.seeds import global_seed
from members.training.optimizers import TorchOptimizer
from members.training.trainer import NOISY_SLACK, Recipe, Trainer
from orchestrator.methods.ensemble import annealing_recipe
from orchestrator.methods.interface import Method, Phase, Setup, TrainingSize, UntrainedNetwork
from orchestrator.settings import Experiment
from orchestrator.stages import Stage

# A flat prior has no ELBO, so without weight decay the prior is a standard normal.
PRECISION_WITHOUT_DECAY = 1.0
# The default `variational.lr`, times the steps of the phase. It lets σ grow about twentyfold.
# With far more weights than rows, going on up the ELBO leads to the prior, and predicts badly.
TOTAL_LR = 6.0
LOG_STD = "log_std/"


@dataclass(kw_only=True)
class MeanField(TorchOptimizer):
    """Descends −ELBO / N. Between steps the weights are μ, and `state` has log σ.

    μ goes on with pretraining's optimiser. log σ has Adam, at `std_factor` times the learning rate.
    `kl_share` is the KL term's weight in the loss, and `weight_decay` must be λ times it.
    """

    kl_share: float
    initial_std: float
    std_factor: float
    seed: int
    # During a step: μ, and σ ⊙ ε.
    _drawn: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def log_std(self, name: str) -> Tensor:
        if (entry := LOG_STD + name) not in self.state:
            self.state[entry] = self._empty(entry).fill_(math.log(self.initial_std))
        return self.state[entry]

    @torch.no_grad()
    def before_gradient(self, step: int) -> None:
        # The noise depends on the step alone, so resumed and data-parallel workers draw the same.
        device = next(iter(self.weights.values())).device
        with global_seed(self.seed, "variational", step, device=device):
            for name, weight in self.weights.items():
                noise = torch.randn(weight.shape, dtype=weight.dtype, device=weight.device)
                deviation = self.log_std(name).exp().mul_(noise)
                self._drawn[name] = weight.clone(), deviation
                weight += deviation

    @torch.no_grad()
    def step(self, lr: float, step: int) -> None:
        log_stds = {}
        for name, weight in self.weights.items():
            mean, deviation = self._drawn.pop(name)
            weight.copy_(mean)
            if weight.grad is None:  # The KL term also covers weights that this batch did not use.
                weight.grad = torch.zeros_like(weight)
            log_std = log_stds[LOG_STD + name] = self.log_std(name)
            of_kl = (2 * log_std).exp_().mul_(self.weight_decay).sub_(self.kl_share)
            log_std.grad = of_kl.addcmul_(weight.grad, deviation)
        super().step(lr, step)
        adam = TorchOptimizer(log_stds, "adam", 0.9, 0.0, fused=self.fused, state=self.state)
        adam.step(self.std_factor * lr, step)

    def _empty(self, entry: str) -> Tensor:
        """Adam's entries for log σ, such as "exp_avg/log_std/fc.weight", are like its weight's."""
        return super()._empty(entry.replace(f"/{LOG_STD}", "/", 1))


def _mean_field(
    recipe: Recipe, weights: Tensors, seed: int, fused: bool, **settings: float
) -> MeanField:
    common = weights, recipe.optimizer, recipe.momentum, recipe.weight_decay
    return MeanField(*common, fused=fused, seed=seed, **settings)  # type: ignore[arg-type]


class VariationalPhase(Phase):
    stages = (Stage.LATER_PHASES, Stage.VARIATIONAL)
    # log σ and its two moments, a checkpoint's copies of those, and a step's μ and σ ⊙ ε.
    extra_copies = 8
    fits_variance = True
    needs_plain_nll = True

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        settings, recipe = experiment.variational, annealing_recipe(experiment)
        precision = size.targets * recipe.weight_decay or PRECISION_WITHOUT_DECAY
        kl_share = settings.kl_weight / size.targets
        std_lr = settings.lr or TOTAL_LR / (recipe.epochs * size.batches)
        # Clipping, and AdamW's kind of decay, would each maximise something other than the ELBO.
        return replace(
            recipe,
            optimizer="sgd" if recipe.optimizer == "sgd" else "adam",
            clip_norm=None,
            weight_decay=precision * kl_share,
            make_optimizer=partial(
                _mean_field,
                kl_share=kl_share,
                initial_std=settings.initial_std,
                std_factor=std_lr / recipe.schedule(0),
            ),
            slack=NOISY_SLACK,
        )

    def inspect(self, network: UntrainedNetwork) -> None:
        for name, weight in network.model.named_parameters():
            if weight.requires_grad and weight.is_complex():
                raise InputError(f"variational needs real weights, and '{name}' is complex")

    def finish(
        self, plan: Setup, member: int, trainer: Trainer, found: Posterior, scores: list[float]
    ) -> Posterior:
        fitted = trainer.optimizer
        assert isinstance(fitted, MeanField)
        variance = {name: (2 * fitted.log_std(name)).exp() for name in fitted.weights}
        if not all(one.isfinite().all() for one in variance.values()):
            raise DivergedError("training diverged (the weights' variances are not finite)")
        return replace(
            found,
            variance=variance,
            deviations={name: one.new_empty(0, *one.shape) for name, one in variance.items()},
            # In training, too, each draw was normalised by its own statistics.
            stale_norms=tuple(name for name, _, frozen in batch_norms(trainer.model) if not frozen),
        )


class Variational(Method):
    is_random = True
    spread_settings = ("variational.initial_std",)

    def distribution(self, plan: Setup, stored: StoredPosterior) -> Posterior:
        return stored.load()


VARIATIONAL = Variational(
    "variational", "Mean-field VI", VariationalPhase("variational", "Variational", "train.lr")
)
