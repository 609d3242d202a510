"""The stored draws of a method that is fitted on the data, which its export cannot make again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from members import files
from members.errors import InputError
from members.files import Tensors
from members.inference.draws import WeightDistribution
from members.posteriors.posterior import RandomDraws
from orchestrator.locations import Location
from orchestrator.store.runs import RunFolder

_KIND = "set of draws"


@dataclass(frozen=True)
class StoredDraws(RandomDraws):
    """A `WeightDistribution` that has only the `draws` that were scored, by their keys."""

    mean: Tensors
    buffers: Tensors
    sampled: Sequence[str]
    stale_norms: Sequence[str]
    draws: dict[str, Tensors]

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        return self.draws[str(key)]

    @classmethod
    def read(
        cls, folder: RunFolder, method: str, member: int, centre: WeightDistribution
    ) -> Self | None:
        """Return None unless they are sound and up to date. `centre` is what `fit` was given."""
        try:
            draws, facts = files.read(draws_path(folder, method, member), _KIND)
        except (FileNotFoundError, InputError):
            return None
        if facts["basis"] != folder.basis(method, member):
            return None
        sampled = draws.pop("mean")
        return cls(centre.mean | sampled, centre.buffers, list(sampled), facts["stale"], draws)


def encoded_draws(
    fitted: WeightDistribution, keys: Sequence[int], scale: float | None, basis: dict[str, Any]
) -> Iterator[bytes]:
    """Yield a file's content. It has the mean too, which a posterior omits for a frozen layer."""
    mean = {name: fitted.mean[name] for name in fitted.sampled}
    groups = {"mean": mean}
    for key in keys:
        drawn = fitted.sample_branch(key, scale)
        groups[str(key)] = {name: one.to(mean[name].dtype) for name, one in drawn.items()}
    return files.encode_in_chunks(_KIND, groups, {"basis": basis, "stale": fitted.stale_norms})


def draws_path(folder: RunFolder, method: str, member: int) -> Location:
    return folder.path / "draws" / f"{method}-{member:03d}.safetensors"


def has_draws(folder: RunFolder, method: str, member: int) -> bool:
    """Whether they are stored for the current posterior and settings. It reads only the header."""
    try:
        header = files.read_header(draws_path(folder, method, member), _KIND)
    except (FileNotFoundError, InputError):
        return False
    return bool(header["facts"]["basis"] == folder.basis(method, member))
