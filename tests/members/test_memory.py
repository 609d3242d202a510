"""The memory limit, read from imitations of /proc/self and /sys/fs/cgroup."""

from types import SimpleNamespace

import psutil
import pytest

from members import memory

HOST = 1000
UNLIMITED = 9223372036854771712
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate,memory_recursiveprot"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Gives the limit for a process's `groups`, in a tree of `files` mounted from `root` down."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=HOST))
    monkeypatch.setattr(memory, "PROCESS", tmp_path)

    def read(groups, kind, files, root="/"):
        for name, content in files.items():
            path = tmp_path / "the tree" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        (tmp_path / "cgroup").write_text(f"{groups}\n")
        (tmp_path / "mountinfo").write_bytes(
            b"22 1 8:1 / /media/caf\xe9 rw - ext4 /dev/sda1 rw\n"
            + f"36 22 0:32 {root} {tmp_path}/the\\040tree rw shared:9 - {kind}\n".encode()
        )
        return memory.total_memory()

    return read


@pytest.mark.parametrize(
    ("groups", "kind", "file", "none"),
    [
        ("0::/slurm/job/step", V2, "memory.max", "max"),
        ("5:cpu:/other\n4:memory:/slurm/job/step\n0::/", V1, "memory.limit_in_bytes", UNLIMITED),
        ("4:cpu,memory:/slurm/job/step", "cgroup none rw,cpu,memory", "memory.limit_in_bytes", -1),
    ],
)
@pytest.mark.parametrize("least", [".", "slurm", "slurm/job", "slurm/job/step"])
def test_the_least_limit_of_the_enclosing_cgroups_counts(limit, groups, kind, file, none, least):
    limits = {"slurm": none, "slurm/job": 700, "slurm/job/step": none, least: 500}
    limits |= {"other": 1, "slurm/other": 1, "slurm/job/step/below": 1}
    assert limit(groups, kind, {f"{group}/{file}": size for group, size in limits.items()}) == 500


@pytest.mark.parametrize("size", ["max", HOST + 1, "", "1G"])
def test_without_a_lower_limit_it_is_the_hosts_memory(limit, size):
    assert limit("0::/job", V2, {"job/memory.max": size}) == HOST


def test_a_container_with_a_namespace_is_the_root(limit):
    assert limit("0::/", V2, {"memory.max": 500}) == 500


@pytest.mark.parametrize(("below", "expected"), [("", 500), ("/job", 300)])
def test_a_container_without_a_namespace_mounts_its_part_of_the_tree(limit, below, expected):
    files = {"memory.limit_in_bytes": 500, "job/memory.limit_in_bytes": 300}
    groups = rf"4:memory:/pod\x2d1.slice:cri:abc{below}"
    assert limit(groups, V1, files, root=r"/pod\134x2d1.slice:cri:abc") == expected


def test_version_1_tells_the_limit_of_a_hidden_ancestor(limit):
    stat = "cache 1\nhierarchical_memory_limit 500\nhierarchical_memsw_limit 2"
    assert limit("4:memory:/", V1, {"memory.limit_in_bytes": UNLIMITED, "memory.stat": stat}) == 500


@pytest.mark.parametrize(
    ("groups", "root"), [("0::/../job", "/"), ("0::/job", "/other"), ("", "/")]
)
def test_a_mount_that_does_not_hold_the_process_sets_no_limit(limit, groups, root):
    assert limit(groups, V2, {"memory.max": 500}, root) == HOST


@pytest.mark.usefixtures("limit")
def test_a_system_without_cgroups_has_the_hosts_memory():
    assert memory.total_memory() == HOST
