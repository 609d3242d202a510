"""A run's stored summaries, which take the place of predictions that are too large to keep."""

from typing import Any, Literal

from members import files
from members.errors import InputError
from members.inference.summarising import Summaries
from members.likelihoods.summaries import LabelSummary, Summary
from orchestrator import locations
from orchestrator.locations import Location
from orchestrator.store.folder import Folder
from orchestrator.store.runs import RunFolder, file_name_of, tensors_of

# The first pass gives what calibration needs. The second is made with that calibration.
Pass = Literal["calibrating", "scoring"]
KIND = "summaries"
# The most subsets of members of one size that are tempered. Each costs a softmax of every row.
TEMPERED_SUBSETS = 10


def stored_bytes(folder: Folder) -> int:
    path = folder.path / KIND
    return sum((path / name).stat().st_size for name in locations.files_in(path))


class SummaryFiles:
    """One pass for one stored name. Each part is a file, so the pass resumes where it stopped."""

    def __init__(self, folder: RunFolder, name: str, which: Pass) -> None:
        self._folder, self._name = folder, name
        self._path = folder.path / KIND / file_name_of(name) / which

    def basis(self, members: list[int], parts: int, request: str) -> dict[str, Any]:
        """Return all that the pass depends on. `request` is a digest of what it computes."""
        own = {str(member): self._folder.basis(self._name, member) for member in members}
        return {"members": own, "parts": parts, "request": request}

    def has(self, part: int, basis: dict[str, Any]) -> bool:
        return self._folder.current(self._part(part), KIND, basis) is not None

    def write(self, part: int, basis: dict[str, Any], found: Summaries | None) -> None:
        """`found` is None for a part that has no label."""
        mixes, each, shares = found or ({}, [], [])
        groups = {name: tensors_of(one) for name, one in mixes.items()}
        for name, tensors in (("each", each), ("shares", shares)):
            groups[name] = {str(at): one for at, one in enumerate(tensors)}
        metadata = {"draws": {name: one.draws for name, one in mixes.items()}, "basis": basis}
        self._folder.write(self._part(part), files.encode(KIND, groups, metadata))

    def keep_only(self, parts: int) -> None:
        """Delete the parts that an earlier pass over more batches has left."""
        kept = {self._part(part).name for part in range(parts)}
        stored = locations.files_in(self._path)
        self._folder.remove(self._path / name for name in stored if name not in kept)

    def read(self) -> Summaries:
        try:
            parts = list(map(self._read, range(self._stored_basis(0)["parts"])))
        except FileNotFoundError:
            raise InputError(
                f"{self._path} is missing or incomplete: `multiswag evaluate` writes it"
            ) from None
        return Summaries.concatenate([part for part in parts if part.mixes])

    def covers(self, member: int) -> bool:
        """Whether every part is stored, for the member's current posterior and settings."""
        try:
            first = self._stored_basis(0)
            is_whole = all(self._stored_basis(part) == first for part in range(1, first["parts"]))
            own = self._folder.basis(self._name, member)
            return is_whole and first["members"].get(str(member)) == own
        except (FileNotFoundError, InputError):
            return False

    def is_of(self, members: list[int]) -> bool:
        """Whether it covers those members, and no others."""
        is_covered = all(map(self.covers, members))
        return is_covered and len(self._stored_basis(0)["members"]) == len(members)

    def _read(self, part: int) -> Summaries:
        groups, metadata = files.read(self._part(part), KIND)
        mixes = {}
        for name, draws in metadata["draws"].items():
            kind = Summary if "brier" in groups[name] else LabelSummary
            mixes[name] = kind(**groups[name], draws=draws)
        return Summaries(mixes, list(groups["each"].values()), list(groups["shares"].values()))

    def _stored_basis(self, part: int) -> Any:
        return files.read_header(self._part(part), KIND)["facts"]["basis"]

    def _part(self, part: int) -> Location:
        return self._path / f"{part:03d}.safetensors"
