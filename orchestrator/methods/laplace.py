"""The Kronecker-factored Laplace approximation (Ritter et al., 2018) of a network's last layer.

Each member of the deep ensemble gets a Gaussian over that layer's weights W, centred on its own:

    precision = B ⊗ A + τ I,    A = Σₙ φₙ φₙᵀ,    B = (1 / N) Σₙ ∇²ℓₙ

Here φₙ is the layer's input for training target n, with a 1 appended for the bias, and ∇²ℓₙ is the
Hessian of that target's loss with respect to the layer's outputs.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from members.errors import DivergedError, InputError
from members.files import Tensors
from members.inference.draws import using_mean
from members.likelihoods import Likelihood
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.nn.models import (
    Batch,
    Inputs,
    cloned,
    cpu_copy,
    evaluating,
    forward,
    modules_of,
    parameters_of,
)
from members.posteriors.posterior import Posterior, RandomDraws
from members.seeds import global_seed, seeded_generator
from orchestrator.methods.ensemble import ANNEALING
from orchestrator.methods.interface import MemberContext, Method, Setup, UntrainedNetwork

# The candidates for τ, and how many validation targets and draws score each.
PRIOR_PRECISIONS = [10 ** (half / 2) for half in range(-4, 17)]
SEARCH_TARGETS, SEARCH_DRAWS = 4096, 32
# Each factor is decomposed whole, and B takes a backward pass for each output.
MOST_FEATURES, MOST_OUTPUTS = 8192, 2000


@dataclass(frozen=True)
class KroneckerGaussian(RandomDraws):
    """A `WeightDistribution`. Each factor is held as its eigenvalues and eigenvectors."""

    mean: Tensors
    buffers: Tensors
    # The layer's weight, and then its bias if it has one.
    sampled: list[str]
    input_factor: tuple[Tensor, Tensor]
    output_factor: tuple[Tensor, Tensor]
    prior_precision: float = 1.0
    stale_norms: Sequence[str] = ()

    @property
    def weights(self) -> Tensor:
        """W, with the bias as its last column."""
        return torch.column_stack([self.mean[name] for name in self.sampled]).double()

    @property
    def eigenvalues(self) -> Tensor:
        """The precision's eigenvalues, in the shape of W."""
        return torch.outer(self.output_factor[0], self.input_factor[0]) + self.prior_precision

    def deviation(self, noise: Tensor) -> Tensor:
        """precision^(−1/2) times `noise`. The symmetric root is the same for any eigenvectors."""
        left, right = self.output_factor[1], self.input_factor[1]
        return left @ (left.T @ noise @ right * self.eigenvalues.rsqrt()) @ right.T

    def log_marginal_likelihood(self) -> float:
        """Return −(τ ‖W‖² + log det(precision / τ)) / 2: the terms that depend on τ."""
        prior = self.prior_precision * self.weights.square().sum()
        return -float(prior + (self.eigenvalues / self.prior_precision).log().sum()) / 2

    def sample_weights(self, key: int) -> Tensor:
        weights, generator = self.weights, seeded_generator(key, "laplace")
        noise = torch.randn(weights.shape, generator=generator, dtype=weights.dtype)
        return weights + self.deviation(noise)

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        columns = self.sample_weights(key).split(self.mean[self.sampled[0]].shape[1], dim=1)
        pairs = zip(self.sampled, columns, strict=True)
        return {name: part.reshape(self.mean[name].shape) for name, part in pairs}


def last_layer(model: nn.Module, example: Inputs) -> str:
    """The name of the linear layer that gives the network's outputs, before any log-softmax."""
    calls: list[tuple[str, Tensor]] = []

    def record(name: str, _: nn.Module, __: object, output: Tensor) -> None:
        calls.append((name, output.clone()))

    layers = {name: one for name, one in modules_of(model).items() if isinstance(one, nn.Linear)}
    with evaluating(model), ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        outputs = forward(model, cloned(example))
    name, last = calls[-1] if calls else ("", torch.empty(0))
    if last.shape != outputs.shape or not any(map(outputs.allclose, (last, last.log_softmax(-1)))):
        raise InputError("laplace needs a network whose outputs come straight from an nn.Linear")
    layer, weights = layers[name], model.named_parameters(remove_duplicate=False)
    uses = sum(weight is layer.weight for _, weight in weights)
    if uses != 1 or [called for called, _ in calls].count(name) != 1:
        raise InputError(
            f"laplace needs a last layer with plain weights, used once; '{name}' is not"
        )
    if layer.in_features > MOST_FEATURES or layer.out_features > MOST_OUTPUTS:
        raise InputError(
            f"laplace takes a last layer of up to {MOST_FEATURES:,} inputs and {MOST_OUTPUTS:,} "
            f"outputs; '{name}' has {layer.in_features:,} and {layer.out_features:,}"
        )
    return name


def labelled_features(
    model: nn.Module, layer: nn.Module, rows: Iterable[Batch], likelihood: Likelihood
) -> Generator[tuple[Tensor, Tensor], None, None]:
    """For each batch, φ and the target of each labelled position, on the CPU."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        for inputs, targets in rows:
            forward(model, inputs)
            labelled = likelihood.labelled(targets)
            if likelihood.target_names:  # A row's targets share its features.
                labelled = labelled.any(dim=-1)
            features = seen.pop().reshape(*labelled.shape, -1)[labelled].cpu().double()
            if layer.bias is not None:
                features = nn.functional.pad(features, (0, 1), value=1.0)
            if len(features):
                yield features, targets[labelled].cpu()


def fit_factors(
    weights: Tensor, batches: Iterator[tuple[Tensor, Tensor]], likelihood: Likelihood
) -> list[tuple[Tensor, Tensor]]:
    """Compute A and B, and return the eigenvalues and eigenvectors of each."""
    inputs, outputs = (weights.new_zeros(size, size) for size in reversed(weights.shape))
    count = 0
    for features, targets in batches:
        inputs += features.T @ features
        outputs += len(targets) * _mean_hessian(likelihood, features @ weights.T, targets)
        count += len(targets)
    if not (inputs.isfinite().all() and outputs.isfinite().all()):
        raise DivergedError("the last layer's inputs are not finite")
    # A regression's loss is not convex in its noise, so B may have small negative eigenvalues.
    return [(v.clamp_min(0), u) for v, u in map(torch.linalg.eigh, (inputs, outputs / count))]


def _mean_hessian(likelihood: Likelihood, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of the rows' Hessians, by differentiating a shift of all their outputs."""
    shift = outputs.new_zeros(outputs.shape[1])
    return torch.autograd.functional.hessian(lambda s: likelihood.loss(outputs + s, targets), shift)


def choose_prior(
    fitted: KroneckerGaussian,
    validation: Iterator[tuple[Tensor, Tensor]],
    likelihood: Likelihood,
    sample: WeightsAndGroups = PLAIN,
) -> KroneckerGaussian:
    """Choose τ by the validation NLL, or by the marginal likelihood if there are no such rows."""
    candidates = [replace(fitted, prior_precision=precision) for precision in PRIOR_PRECISIONS]
    batches = []
    for batch in validation:
        batches.append(batch)
        if sum(len(targets) for _, targets in batches) >= SEARCH_TARGETS:
            break
    if not batches:
        return max(candidates, key=KroneckerGaussian.log_marginal_likelihood)
    features, targets = map(torch.cat, zip(*batches, strict=True))

    labelled, truth = likelihood.labelled(targets), likelihood.labelled_targets(targets)

    def log_likelihood(candidate: KroneckerGaussian) -> float:
        draws = (features @ candidate.sample_weights(key).T for key in range(SEARCH_DRAWS))
        found = (likelihood.predict_labelled([(outputs, labelled)]) for outputs in draws)
        each = torch.stack([one.log_prob(truth) for one in found])
        return float(sample[: each.shape[1]].mean(each.logsumexp(dim=0)))

    return max(candidates, key=log_likelihood)


class Laplace(Method):
    is_random = fits_on_data = True

    def inspect(self, network: UntrainedNetwork) -> str:
        return last_layer(network.model, network.example)

    def fit(self, distribution: Posterior, context: MemberContext) -> KroneckerGaussian:
        plan, data, _, model, device = context
        layer = modules_of(model)[plan.inspected[self]]
        sampled = _names_of(layer, model)
        rows, held = (data.batches(s, plan.batch_size, device) for s in ("train", "validation"))
        # An epoch draws rows in proportion to their weights.
        trained = rows.epoch(plan.experiment.seed) if rows.is_weighted else rows
        train, validation = (
            labelled_features(model, layer, one, data.likelihood) for one in (trained, held)
        )
        # Closing a generator removes its hook from the layer, also after an error.
        with using_mean(model, distribution) as base, global_seed("laplace"):
            # The last layer may be frozen.
            mean = distribution.mean | cpu_copy({n: base[n] for n in sampled if n in base})
            weights = torch.column_stack([mean[name] for name in sampled]).double()
            with closing(train), closing(validation):
                inputs, outputs = fit_factors(weights, train, data.likelihood)
                fitted = KroneckerGaussian(mean, distribution.buffers, sampled, inputs, outputs)
                return choose_prior(fitted, validation, data.likelihood, data.sample("validation"))

    def branch(
        self, plan: Setup, model: nn.Module, example: Inputs
    ) -> tuple[str, list[str]] | None:
        name = plan.inspected[self]
        return (name, _names_of(modules_of(model)[name], model)) if name else None


def _names_of(layer: nn.Module, model: nn.Module) -> list[str]:
    names = {id(weight): name for name, weight in parameters_of(model).items()}
    return [names[id(weight)] for weight in (layer.weight, layer.bias) if weight is not None]


LAPLACE = Laplace("laplace", "Laplace", ANNEALING)
