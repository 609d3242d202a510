"""Tensor files: safetensors with a JSON header that holds a kind, a version and a checksum."""

import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from members.errors import InputError

VERSION = 1

Tensors = dict[str, Tensor]
Groups = dict[str, Tensors]


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or leave it as it was."""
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


def encode(kind: str, groups: Mapping[str, Mapping[str, Tensor]], facts: dict[str, Any]) -> bytes:
    """The bytes of a file that holds each tensor as `group/name`, and `facts` as JSON."""
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, named in groups.items()
        for name, tensor in named.items()
    }
    header = {
        "kind": kind,
        "version": VERSION,
        "checksum": _checksum(tensors),
        "names": {group: list(named) for group, named in groups.items()},
        "facts": facts,
    }
    text = json.dumps(header, allow_nan=False, default=lambda scalar: scalar.item())
    return safetensors.torch.save(tensors, metadata={"multiswag": text})


def read_header(path: Path, kind: str) -> dict[str, Any]:
    """The header alone, without reading any tensor."""
    with _opened(path, kind) as file:
        metadata = file.metadata() or {}
        if "multiswag" not in metadata:
            raise InputError(f"{path} holds plain tensors, not a multiswag {kind}")
        header: dict[str, Any] = json.loads(metadata["multiswag"])
        if header["kind"] != kind:
            raise InputError(f"{path} holds a {header['kind']}, not a {kind}")
        if header["version"] > VERSION:
            raise InputError(
                f"{path} has format version {header['version']} and this multiswag reads up to "
                f"{VERSION}: upgrade multiswag"
            )
    return header


def read(path: Path, kind: str) -> tuple[Groups, dict[str, Any]]:
    """The groups and facts that `encode` was given."""
    header = read_header(path, kind)
    with _opened(path, kind) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if _checksum(tensors) != header["checksum"]:
            raise InputError(f"{path} is damaged: its tensors do not match their checksum")
        groups = {
            group: {name: tensors[f"{group}/{name}"] for name in names}
            for group, names in header["names"].items()
        }
        return groups, header["facts"]


@contextmanager
def _opened(path: Path, kind: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise InputError(
            f"{path} is not a multiswag {kind}: it is damaged, or in another format such as a "
            f"torch.save checkpoint ({error})"
        ) from error


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for key in sorted(tensors):
        if tensors[key].numel():
            content = tensors[key].reshape(-1).view(torch.uint8).numpy()
            checksum = zlib.crc32(content.data, checksum)
    return checksum
