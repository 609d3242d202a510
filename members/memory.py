"""How much memory this process may use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

PROCESS = Path("/proc/self")


def total_memory() -> int:
    """The host's memory in bytes, or less if a cgroup limits it, as containers and Slurm do."""
    limits = [psutil.virtual_memory().total]
    for folder in _enclosing_cgroups():
        limits += re.findall(r"^\d+$", _read(folder / "memory.max"))
        # Version 1 reports the least limit of all ancestors, even those that a container hides.
        limits += re.findall(r"hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
        limits += re.findall(r"^\d+$", _read(folder / "memory.limit_in_bytes"))
    return min(map(int, limits))


def _enclosing_cgroups() -> Iterator[Path]:
    """Yield the folders of this process's memory cgroup and its visible ancestors (cgroups(7))."""
    groups, mounts = _read(PROCESS / "cgroup"), _read(PROCESS / "mountinfo")
    for group_pattern, mount_pattern in (
        (r"0:", r"cgroup2 "),
        (r"\d+:[^:\n]*\bmemory\b[^:\n]*", r"cgroup \S+ \S*\bmemory\b"),
    ):
        own = re.search(rf"^{group_pattern}:(.+)", groups, re.MULTILINE)
        # A mount shows the tree from `root` down. A container's often starts at its own cgroup.
        for mount in re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {mount_pattern}", mounts, re.M):
            root, folder = map(_unescaped, mount)
            if own and Path(own[1]).is_relative_to(root):
                below = Path(own[1]).relative_to(root)
                if ".." not in below.parts:  # Otherwise the process is outside its namespace.
                    yield from (folder / one for one in (below, *below.parents))


def _unescaped(path: str) -> Path:
    """Undo the octal escapes of spaces and backslashes in `mountinfo`."""
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
