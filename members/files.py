"""Tensor files: safetensors with a JSON header that holds a kind, a version and a checksum."""

import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from members.errors import DamagedError, InputError

VERSION = 1
CHUNK_BYTES = 2**22
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_PARSE_ERRORS = (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError)

Tensors = dict[str, Tensor]
Groups = dict[str, Tensors]


class Readable(Protocol):
    """A path, local or not."""

    def open(self, mode: Any) -> Any: ...

    def read_bytes(self) -> bytes: ...


def write_whole(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def encode(
    kind: str, groups: Mapping[str, Mapping[str, Tensor]], metadata: dict[str, Any]
) -> bytes:
    """The bytes of a file that holds each tensor as `group/name`, and `metadata` as JSON."""
    return b"".join(encode_in_chunks(kind, groups, metadata))


def encode_in_chunks(
    kind: str, groups: Mapping[str, Mapping[str, Tensor]], metadata: dict[str, Any]
) -> Iterator[bytes]:
    """Yield `encode`'s bytes in chunks of `CHUNK_BYTES`. The tensors must not change meanwhile."""
    tensors = {
        f"{group}/{name}": tensor.detach()
        for group, named in groups.items()
        for name, tensor in named.items()
    }
    for named in groups.values():
        check_types(named)
    header = {
        "kind": kind,
        "version": VERSION,
        "checksum": _checksum(tensors),
        "names": {group: list(named) for group, named in groups.items()},
        "facts": metadata,
        "layout": _layout(tensors),
    }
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
    for chunk in (chunk for key in keys for chunk in _byte_chunks(tensors[key])):
        if size + len(chunk) > CHUNK_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
        pending.append(chunk)
        size += len(chunk)
    yield b"".join(pending)


def check_types(tensors: Mapping[str, Tensor]) -> None:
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
    """The header alone, without reading any tensor. A file of the wrong length is refused."""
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
        # Early files have no checksum of their header ("seal") or of their layout.
        if (seal := header.pop("seal", None)) is not None and seal != _json_checksum(header):
            raise DamagedError(f"{path} is damaged: its header does not match its checksum")
        if header["kind"] != kind:
            raise InputError(f"{path} holds a {header['kind']}, not a {kind}")
        if header["version"] > VERSION:
            raise InputError.too_new(path, header["version"], VERSION)
    return header


def read(path: Readable, kind: str) -> tuple[Groups, dict[str, Any]]:
    """Return the tensor groups and the metadata that `encode` was given."""
    header = read_header(path, kind)
    with _parsing(path, kind):
        if isinstance(path, Path):
            tensors = safetensors.torch.load_file(path)
        else:
            tensors = safetensors.torch.load(path.read_bytes())
        layout = _layout(tensors)
        if _checksum(tensors) != header["checksum"] or layout != header.get("layout", layout):
            raise DamagedError(f"{path} is damaged: its tensors do not match their checksum")
        groups = {
            group: {name: tensors[f"{group}/{name}"] for name in names}
            for group, names in header["names"].items()
        }
        return groups, header["facts"]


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


def _layout(tensors: Tensors) -> int:
    return _json_checksum({k: [str(tensors[k].dtype), *tensors[k].shape] for k in sorted(tensors)})


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for key in sorted(tensors):
        for chunk in _byte_chunks(tensors[key]):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _byte_chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield a tensor's bytes, copying only `CHUNK_BYTES` at a time from its device."""
    flat = tensor.resolve_conj().contiguous().view(-1)
    for part in flat.split(CHUNK_BYTES // flat.itemsize) if len(flat) else ():
        # A lone value counts as contiguous whatever its stride.
        yield part.cpu().as_strided(part.shape, (1,)).view(torch.uint8).numpy().data
