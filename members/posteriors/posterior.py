"""One member's distribution over weights: a low-rank plus diagonal Gaussian."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from members import files
from members.errors import DamagedError, InputError
from members.files import Groups, Readable, Tensors
from members.nn.devices import has_room
from members.nn.models import (
    buffers_of,
    check_match,
    check_sized,
    check_storable,
    cpu_copy,
    parameters_of,
    state_of,
    to_device,
)
from members.nn.transfer import send
from members.posteriors.base import (
    BASE_FILE,
    Base,
    Checksums,
    check_base,
    checksums_of,
    rebuilt_weights,
)
from members.posteriors.moments import check_variance
from members.seeds import draw_seeds, seeded_generator

# One set of weights; SWAG's Gaussian; or snapshots that are each a draw, as mean plus deviation.
PosteriorKind = Literal["point", "gaussian", "snapshots"]
_GROUPS = ("mean", "buffers", "variance", "deviations")


def default_scale(rank: int) -> float:
    """Return the default covariance scale: 0.5 with a low-rank term, 1 for diagonal SWAG."""
    return 0.5 if rank else 1.0


class RandomDraws:
    """Base of the distributions whose draws are each made from a seed, and weighted equally."""

    def draw_keys(self, seed: int, member: int, draws: range) -> Sequence[int]:
        return draw_seeds(seed, member, draws)

    def share(self, key: int) -> float:
        return 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(RandomDraws):
    """SWAG's Gaussian (Maddox et al., 2019): N(mean, scale · (diag(variance) + D Dᵀ / (k − 1))).

    `deviations` holds D's k columns. Only parameters named in `variance` are sampled; the rest (the
    trunk) stay at `mean`. `stale_norms` names the batch-norm layers whose statistics are recomputed
    for each draw. A complex weight's real and imaginary parts each get half of its `variance`.

    `last` may hold the final weights of training. If `kind` is "snapshots", each column plus the
    mean is itself a draw, and `shares` may give their weights in the average. Without a `kind`, it
    is a Gaussian if it has a variance, and otherwise a point.

    `base` has the checksums of frozen weights that `mean` leaves out. The model supplies those.
    """

    mean: Tensors
    buffers: Tensors
    variance: Tensors = field(default_factory=dict)
    deviations: Tensors = field(default_factory=dict)
    stale_norms: tuple[str, ...] = ()
    snapshots: int = 1
    last: Tensors = field(default_factory=dict)
    shares: tuple[float, ...] = ()
    kind: PosteriorKind | None = None
    base: Checksums = field(default_factory=dict)

    def __repr__(self) -> str:
        sampled, weights = (sum(map(torch.numel, d.values())) for d in (self.variance, self.mean))
        return (
            f"Posterior({sampled:,} of {weights:,} weights sampled, rank {self.rank}, "
            f"{self.snapshots} snapshots)"
        )

    @classmethod
    def from_model(cls, model: nn.Module, *, store_frozen: bool = True) -> Self:
        """Return a point mass at the model's current weights, as for a deep ensemble's member.

        With `store_frozen=False`, frozen weights are left out, and the model must supply them.
        """
        check_storable(model)
        base = {} if store_frozen else checksums_of(rebuilt_weights(model))
        own = {name: weight for name, weight in parameters_of(model).items() if name not in base}
        return cls(cpu_copy(own), cpu_copy(buffers_of(model)), base=base)

    def at_mean(self) -> Self:
        """Return a point mass at the mean, which is the SWA solution."""
        return replace(self, variance={}, deviations={}, last={}, shares=(), kind=None)

    def sliced(self, rank: int, sampled: Iterable[str]) -> Self:
        """Return the posterior at a lower rank, with only `sampled` parameters varying."""
        variance = {name: self.variance[name] for name in sampled}
        deviations = {name: self.deviations[name][:rank] for name in variance}
        return replace(self, variance=variance, deviations=deviations)

    @property
    def rank(self) -> int:
        """The number of deviation columns held."""
        return max(map(len, self.deviations.values()), default=0)

    @property
    def sampled(self) -> Sequence[str]:
        return list(self.variance)

    def sample(
        self, generator: torch.Generator | None = None, scale: float | None = None
    ) -> Tensors:
        """Draw every parameter in `mean`, as `mean + √scale · (σ ⊙ z₁ + D z₂ / √(k − 1))`.

        It has no buffers. Load it with `strict=False`, and then update batch norm yourself.
        """
        device = generator.device if generator else None
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        branch = self.sample_branch(seed, scale)
        return {
            name: branch[name] if name in branch else mean.clone()
            for name, mean in self.mean.items()
        }

    def sample_branch(self, seed: int, scale: float | None) -> Tensors:
        # z₁ is seeded by tensor name and z₂ is a prefix of one stream, so posteriors that differ
        # only in rank or branchout use the same random numbers. Both are made on the host: a GPU
        # would give other numbers, and a run's calibration must fit its export on any device.
        root = math.sqrt(self._scale(scale))
        z2 = torch.from_numpy(np.random.default_rng(seed).standard_normal(self.rank))
        z2 /= math.sqrt(self._divisor)
        if not (names := self.sampled):
            return {}
        noise = []
        for name, variance in self.variance.items():
            check_variance(name, variance)
            like = mean if (mean := self.mean[name]).is_complex() else variance
            generator = seeded_generator(seed, name)
            z1 = torch.randn(variance.shape, generator=generator, dtype=like.dtype, device="cpu")
            noise.append(send(z1, like.device))
        placed = cache(lambda device, dtype: send(z2.to(dtype), device))

        def low_rank(name: str, like: Tensor) -> Tensor:
            deviations = self.deviations[name]
            return torch.tensordot(placed(deviations.device, like.dtype), deviations, 1).to(like)

        # Each of these is one operation for all tensors, which a GPU needs to be kept busy.
        torch._foreach_mul_(noise, torch._foreach_sqrt(list(self.variance.values())))
        torch._foreach_add_(noise, list(map(low_rank, names, noise)))
        torch._foreach_mul_(noise, root)
        drawn = torch._foreach_add([self.mean[name] for name in names], noise)
        return dict(zip(names, drawn, strict=True))

    def log_prob(self, weights: Mapping[str, Tensor], scale: float | None = None) -> Tensor:
        """Return the log density, in float64, of the weights that vary.

        The trunk, and any weight whose variance is zero, have no density and are left out.
        """
        scale = self._scale(scale)
        given = {name: weights[name] for name in self.variance if name in weights}
        check_match(self.variance, given, "the posterior", "the weights")
        if scale == 0 or not any(variance.any() for variance in self.variance.values()):
            raise InputError("this posterior has no density: its variance or the scale is zero")

        def flat(tensors: Mapping[str, Tensor]) -> Tensor:
            parts = (_real_parts(tensors[name]).reshape(-1).cpu() for name in self.variance)
            return torch.cat(list(parts)).double()

        by_part = {}
        for name, variance in self.variance.items():
            check_variance(name, variance)
            halves = self.mean[name].is_complex()
            by_part[name] = torch.stack([variance / 2] * 2, dim=-1) if halves else variance
        variance = flat(by_part)
        moved = variance > 0
        # A column of zeros stands in for rank 0, and changes nothing otherwise.
        columns = [torch.zeros_like(variance)] + [
            flat({name: d[column] for name, d in self.deviations.items()})
            for column in range(self.rank)
        ]
        gaussian = torch.distributions.LowRankMultivariateNormal(
            flat(self.mean)[moved],
            cov_factor=torch.stack(columns, dim=1)[moved] * math.sqrt(scale / self._divisor),
            cov_diag=variance[moved] * scale,
        )
        return gaussian.log_prob(flat(given)[moved])

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        with files.writing(Path(path)) as file:
            file.writelines(self.in_chunks())

    def to_bytes(self) -> bytes:
        return b"".join(self.in_chunks())

    def in_chunks(self) -> Iterator[bytes]:
        groups = {name: getattr(self, name) for name in _GROUPS}
        groups |= {"last": self.last} if self.last else {}
        metadata = {"stale_norms": self.stale_norms, "snapshots": self.snapshots}
        metadata["distribution"] = self.kind or ("gaussian" if self.variance else "point")
        metadata |= {"shares": self.shares} if self.shares else {}
        metadata |= {"base": self.base} if self.base else {}
        return files.encode_in_chunks("posterior", groups, metadata, 2 if self.base else 1)

    @classmethod
    def load(cls, path: str | PathLike[str] | Readable, model: nn.Module | None = None) -> Self:
        """Read a saved posterior, running no code. With `model`, refuse another architecture's.

        A file inside a run's folder gets its frozen weights back from the run's base.
        """
        file = Path(path) if isinstance(path, str | PathLike) else path
        posterior = cls.from_stored(*files.read(file, "posterior"), path)
        if posterior.base and hasattr(file, "absolute"):
            base = _run_base(file.absolute().parent.parent.parent).only(posterior.base)
            if base.checksums == posterior.base:
                mean = files.all_loaded(base.tensors) | posterior.mean
                posterior = replace(posterior, mean=mean, base={})
        if model is not None:
            check_fits(posterior, model, str(path))
        return posterior

    @classmethod
    def from_stored(cls, groups: Groups, metadata: dict[str, Any], path: object) -> Self:
        """Build a posterior from its file's contents. `path` names the file in an error."""
        mean, buffers, variance, deviations = (groups[name] for name in _GROUPS)
        norms, snapshots = tuple(metadata["stale_norms"]), metadata["snapshots"]
        last, shares = groups.get("last", {}), tuple(metadata.get("shares", ()))
        if (kind := metadata.get("distribution")) not in (None, *get_args(PosteriorKind)):
            raise InputError(f"{path} holds a posterior of the kind '{kind}': upgrade multiswag")
        base = metadata.get("base", {})
        return cls(mean, buffers, variance, deviations, norms, snapshots, last, shares, kind, base)

    @property
    def _divisor(self) -> int:
        return max(self.rank - 1, 1)

    def _scale(self, scale: float | None) -> float:
        if scale is None:
            return default_scale(self.rank)
        if not 0 <= scale < math.inf:
            raise InputError(f"scale must be a finite number, 0 or more; got {scale}")
        return scale


def check_fits(
    posterior: Posterior,
    model: nn.Module,
    source: str = "the posterior",
    known: Checksums | None = None,
) -> None:
    """Refuse a model of another architecture, or with other values of the left-out weights.

    `known` has checksums of the model's weights that need not be computed again.
    """
    check_sized(model)
    tensors, known = state_of(model), known or {}
    supplied = {name: tensors[name] for name in posterior.base if name in tensors}
    check_match(tensors, supplied | posterior.mean | posterior.buffers, "the model", source)
    found = known | checksums_of({name: supplied[name] for name in supplied if name not in known})
    check_base(posterior.base, found, "the model")


def relative_to(base: Base, posterior: Posterior, model: nn.Module) -> Posterior:
    """Return the posterior without exactly those weights that `base` has.

    Any others that it had left out are put back, from `model`.
    """
    weights = parameters_of(model)
    shared = {name: one for name, one in posterior.base.items() if base.checksums.get(name) == one}
    mean = posterior.mean | {name: weights[name] for name in posterior.base if name not in shared}
    shared |= base.matching({name: mean[name] for name in mean if name not in posterior.variance})
    mean, last = (
        {name: weight for name, weight in tensors.items() if name not in shared}
        for tensors in (mean, posterior.last)
    )
    return replace(posterior, mean=mean, last=last, base=shared)


def _run_base(folder: Path) -> Base:
    """Open a run's base. Return an empty one if a user's own file merely has the same name."""
    try:
        return Base.open(folder / BASE_FILE)
    except DamagedError:
        raise
    except InputError:
        return Base()


def _real_parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def moved_to(posterior: Posterior, device: torch.device) -> Posterior:
    """Move the tensors that sampling reads to `device`; the deviations only if it has room."""
    mean = to_device({name: posterior.mean[name] for name in posterior.variance}, device)
    variance, deviations = to_device(posterior.variance, device), posterior.deviations
    if has_room(device, sum(tensor.nbytes for tensor in deviations.values())):
        deviations = to_device(deviations, device)
    return replace(posterior, mean=posterior.mean | mean, variance=variance, deviations=deviations)
