import os

import pytest

from braidflow.runtime.limits import usable_cores, usable_memory

VERSION_1 = "4:memory:/job\n2:cpu,cpuacct:/job\n1:name=systemd:/other"


def machine(root, groups, files):
    paths = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in paths.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/job", {"pod/job/cpu.max": "400000 100000", "pod/cpu.max": "200000 100000"}, 2),
        (VERSION_1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, 8),
        # A container sees its own group at the top of the tree.
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_cores(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))
    assert usable_cores(machine(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/job", {"job/memory.max": "max"}, None),
        ("0::/job", {"job/memory.max": "max", "memory.max": "1000"}, 1000),
        (VERSION_1, {"memory/job/memory.limit_in_bytes": "2000"}, 2000),
        (VERSION_1, {"memory/job/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_memory(tmp_path, groups, files, limit):
    physical = usable_memory(tmp_path)
    assert physical == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert usable_memory(machine(tmp_path, groups, files)) == (limit or physical)
