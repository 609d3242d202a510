"""Tensor files: safetensors with a JSON header that holds a kind, a version and a checksum."""

import io
import json
import math
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from members.errors import DamagedError, InputError

# Version 2 is a posterior that leaves out frozen weights. Every other file is written as version 1.
VERSION = 2
CHUNK_BYTES = 2**22
# A file of more than `FEW_BYTES` also has a checksum for each block, so a part can be read alone.
BLOCK_BYTES, FEW_BYTES = 2**18, 2**20
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_PARSE_ERRORS = (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError)

Tensors = dict[str, Tensor]
Groups = dict[str, Tensors]


class Readable(Protocol):
    """A path, local or not."""

    def open(self, mode: Any) -> Any: ...

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class FileInMemory:
    """A `Readable` that holds its bytes. `name` stands for its path in messages."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> io.BytesIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, or some of its rows, that has not been read.

    `span` is where the whole tensor lies in the file. These rows begin `skipped` bytes into it.
    `checksums` has the file's running checksum at the tensor's start, and after each `block` bytes.
    """

    path: Readable
    dtype: torch.dtype
    shape: torch.Size
    span: range
    checksums: list[int]
    block: int
    skipped: int = 0

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        chosen, row = range(len(self))[rows], self.shape[1:]
        skipped = self.skipped + chosen.start * row.numel() * self.dtype.itemsize
        return replace(self, shape=torch.Size([len(chosen), *row]), skipped=skipped)

    @property
    def blocks(self) -> range:
        """The bytes of the file that must be read to check these rows."""
        last = math.ceil((self.skipped + self.nbytes) / self.block)
        return self.span[self.skipped - self.skipped % self.block : last * self.block]

    def chunks(self, size: int) -> Iterator[memoryview]:
        """Read and check the blocks that hold these rows, and yield `size` bytes at a time."""
        flat = replace(self, dtype=torch.uint8, shape=torch.Size([self.nbytes]))
        with self.path.open("rb") as file:
            for part in (flat[at : at + size] for at in range(0, len(flat), size)):
                first, before = divmod(part.skipped, self.block)
                last = first + math.ceil(len(part.blocks) / self.block)
                file.seek(part.blocks.start)
                content = memoryview(file.read(len(part.blocks)))
                if zlib.crc32(content, self.checksums[first]) != self.checksums[last]:
                    raise _mismatch(self.path)
                yield content[before : before + len(part)]


def loaded(tensor: Tensor | StoredTensor) -> Tensor:
    if isinstance(tensor, Tensor):
        return tensor
    result, at = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), 0
    for chunk in tensor.chunks(4 * CHUNK_BYTES) if tensor.nbytes else ():
        result.view(-1).view(torch.uint8).numpy().data[at : at + len(chunk)] = chunk
        at += len(chunk)
    return result


def all_loaded(tensors: Mapping[str, Tensor | StoredTensor]) -> Tensors:
    found = dict(each_loaded(tensors))
    return {name: found[name] for name in tensors}


def each_loaded(tensors: Mapping[str, Tensor | StoredTensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in any order. Neighbours are read together, in one request to a store."""
    stored = {n: one for n, one in tensors.items() if isinstance(one, StoredTensor) and one.nbytes}
    yield from ((name, loaded(one)) for name, one in tensors.items() if name not in stored)
    for names in _neighbours(stored):
        first, last = stored[names[0]], stored[names[-1]]
        if len(names) == 1:
            yield names[0], loaded(first)
            continue
        with first.path.open("rb") as file:
            file.seek(start := first.blocks.start)
            part = FileInMemory(str(first.path), file.read(last.blocks.stop - start))
        for name in names:
            span = range(stored[name].span.start - start, stored[name].span.stop - start)
            yield name, loaded(replace(stored[name], path=part, span=span))


def _neighbours(tensors: Mapping[str, StoredTensor]) -> list[list[str]]:
    """Group the tensors that follow each other in one file, up to `CHUNK_BYTES` in a group."""
    groups: list[list[str]] = []
    start, end = 0, None
    for name, one in sorted(tensors.items(), key=lambda pair: pair[1].blocks.start):
        if end != (id(one.path), one.blocks.start) or one.blocks.stop - start > CHUNK_BYTES:
            groups.append([])
            start = one.blocks.start
        groups[-1].append(name)
        end = id(one.path), one.blocks.stop
    return groups


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def encode(
    kind: str, groups: Mapping[str, Mapping[str, Tensor]], metadata: dict[str, Any]
) -> bytes:
    """Return the bytes of a file that holds each tensor as `group/name`, and `metadata` as JSON."""
    return b"".join(encode_in_chunks(kind, groups, metadata))


def encode_in_chunks(
    kind: str,
    groups: Mapping[str, Mapping[str, Tensor | StoredTensor]],
    metadata: dict[str, Any],
    version: int = 1,
) -> Iterator[bytes]:
    """Yield `encode`'s bytes in chunks of `CHUNK_BYTES`. The tensors must not change meanwhile."""
    tensors = {
        f"{group}/{name}": tensor
        for group, named in groups.items()
        for name, tensor in named.items()
    }
    for named in groups.values():
        check_types(named)
    checksums = _checksums(tensors)
    header = {
        "kind": kind,
        "version": version,
        "checksum": checksums[-1],
        "names": {group: list(named) for group, named in groups.items()},
        "facts": metadata,
        "layout": _layout(tensors),
    }
    if sum(tensor.nbytes for tensor in tensors.values()) > FEW_BYTES:
        header["blocks"] = {"bytes": BLOCK_BYTES, "checksums": checksums}
    header = json.loads(json.dumps(header, allow_nan=False, default=lambda scalar: scalar.item()))
    text = json.dumps(header | {"seal": _json_checksum(header)})
    # safetensors would hold two copies of the file, so it only gives the types' names and order.
    empty = {key: torch.empty(0, dtype=tensor.dtype) for key, tensor in tensors.items()}
    table, end = json.loads(safetensors.torch.save(empty, metadata={"multiswag": text})[8:]), 0
    keys = [key for key in table if key in tensors]
    for key in keys:
        start, end = end, end + tensors[key].nbytes
        table[key] |= {"shape": tensors[key].shape, "data_offsets": [start, end]}
    written = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
    written += b" " * (-len(written) % 8)
    pending: list[Any] = [len(written).to_bytes(8, "little"), written]
    size = 0
    for chunk in (chunk for key in keys for chunk in _byte_chunks(tensors[key], CHUNK_BYTES)):
        if size + len(chunk) > CHUNK_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
        pending.append(chunk)
        size += len(chunk)
    yield b"".join(pending)


def check_types(tensors: Mapping[str, Tensor | StoredTensor]) -> None:
    """Refuse a tensor whose type the format lacks, such as complex128."""
    for dtype, name in {tensor.dtype: name for name, tensor in tensors.items()}.items():
        try:
            safetensors.torch.save({"empty": torch.empty(0, dtype=dtype)})
        except (KeyError, safetensors.SafetensorError) as error:
            raise InputError(
                f"'{name}' is {dtype}, which safetensors cannot store; use float32, float64 or "
                "complex64"
            ) from error


def read_header(path: Readable, kind: str) -> dict[str, Any]:
    """Read and check the header alone. A file of the wrong length is refused."""
    return _read_header(path, kind)[0]


def read(path: Readable, kind: str) -> tuple[Groups, dict[str, Any]]:
    """Return the tensor groups and the metadata that `encode` was given."""
    header = read_header(path, kind)
    with _parsing(path, kind):
        if isinstance(path, Path):
            tensors = safetensors.torch.load_file(path)
        else:
            tensors = safetensors.torch.load(path.read_bytes())
        if checksum(tensors) != header["checksum"]:
            raise _mismatch(path)
        return _grouped(header, tensors), header["facts"]


def read_lazily(path: Readable, kind: str) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Like `read`, but with a `StoredTensor` for each tensor if the file has block checksums."""
    header, tensors = _read_header(path, kind)
    if not header["blocks"]["checksums"]:
        return read(path, kind)
    with _parsing(path, kind):
        return _grouped(header, tensors), header["facts"]


def _read_header(path: Readable, kind: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Return the checked header, and where each tensor lies in the file."""
    with _parsing(path, kind), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("it has no safetensors header")
        table = json.loads(file.read(length))
        metadata = table.pop("__metadata__", {})
        end = max((entry["data_offsets"][1] for entry in table.values()), default=0)
        if file.seek(0, os.SEEK_END) != 8 + length + end:
            raise ValueError("its length is not the one in its header")
        if "multiswag" not in metadata:
            raise InputError(f"{path} holds plain tensors, not a multiswag {kind}")
        header: dict[str, Any] = json.loads(metadata["multiswag"])
        # Files are never rewritten, and early ones have no "seal", "layout" or "blocks".
        if (seal := header.pop("seal", None)) is not None and seal != _json_checksum(header):
            raise DamagedError(f"{path} is damaged: its header does not match its checksum")
        if header["kind"] != kind:
            raise InputError(f"{path} holds a {header['kind']}, not a {kind}")
        if header["version"] > VERSION:
            raise InputError.too_new(path, header["version"], VERSION)
        blocks = header.setdefault("blocks", {"bytes": BLOCK_BYTES, "checksums": []})
        tensors = _locate(path, table, 8 + length, blocks["bytes"], blocks["checksums"])
        if (layout := _layout(tensors)) != header.get("layout", layout):
            raise _mismatch(path)
    return header, tensors


def _locate(
    path: Readable, table: dict[str, Any], start: int, block: int, checksums: list[int]
) -> dict[str, StoredTensor]:
    """Describe each tensor in a safetensors `table`, whose offsets count from `start`."""
    # safetensors knows the types' names, and gives each type for a file of empty tensors.
    names = {entry["dtype"] for entry in table.values()}
    empty = json.dumps({n: {"dtype": n, "shape": [0], "data_offsets": [0, 0]} for n in names})
    types = safetensors.torch.load(len(empty).to_bytes(8, "little") + empty.encode())
    tensors, first = {}, 0
    for key, entry in sorted(table.items()):
        span = range(*(start + offset for offset in entry["data_offsets"]))
        last = first + math.ceil(len(span) / block)
        form = types[entry["dtype"]].dtype, torch.Size(entry["shape"])
        tensors[key] = StoredTensor(path, *form, span, checksums[first : last + 1], block)
        if len(span) != tensors[key].nbytes:
            raise _mismatch(path)
        first = last
    return tensors


def _grouped(header: dict[str, Any], tensors: dict[str, Any]) -> Groups:
    return {
        group: {name: tensors[f"{group}/{name}"] for name in names}
        for group, names in header["names"].items()
    }


def _mismatch(path: Readable) -> DamagedError:
    return DamagedError(f"{path} is damaged: its tensors do not match their checksum")


@contextmanager
def _parsing(path: Readable, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        raise DamagedError(
            f"{path} is not a multiswag {kind}: it is damaged, or in another format such as a "
            f"torch.save checkpoint ({error})"
        ) from error


def _json_checksum(header: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(header).encode())


def _layout(tensors: Mapping[str, Tensor | StoredTensor]) -> int:
    return _json_checksum({k: [str(tensors[k].dtype), *tensors[k].shape] for k in sorted(tensors)})


def checksum(tensors: Tensors) -> int:
    return _checksums(tensors)[-1]


def _checksums(tensors: Mapping[str, Tensor | StoredTensor]) -> list[int]:
    """Return the running CRC-32: at the start, and after each block of each tensor in turn."""
    running = [0]
    for key in sorted(tensors):
        for chunk in _byte_chunks(tensors[key], 16 * BLOCK_BYTES):
            for at in range(0, len(chunk), BLOCK_BYTES):
                running.append(zlib.crc32(chunk[at : at + BLOCK_BYTES], running[-1]))
    return running


def _byte_chunks(tensor: Tensor | StoredTensor, size: int) -> Iterator[memoryview]:
    """Yield a tensor's bytes, fetching only `size` of them at a time from its device or file."""
    if isinstance(tensor, StoredTensor):
        yield from tensor.chunks(size)
        return
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    for part in flat.split(size // flat.itemsize) if len(flat) else ():
        # A lone value counts as contiguous whatever its stride.
        yield part.cpu().as_strided(part.shape, (1,)).view(torch.uint8).numpy().data
