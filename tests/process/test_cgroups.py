import os

import pytest

from shoal.process import cgroups, memory


def lay_out(root, line, files):
    for name, text in {"../../../proc/self/cgroup": line, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "3:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
    ],
)
def test_a_quota_limits_the_cores(tmp_path, monkeypatch, line, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    lay_out(tmp_path, line, files)
    assert cgroups.cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/box", {"pod/box/memory.max": "max", "pod/memory.max": "1000000"}),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": "1000000"}),
    ],
)
def test_the_default_limit_is_most_of_the_containers(tmp_path, line, files):
    lay_out(tmp_path, line, files)
    assert memory.default_limit(tmp_path) == 850_000
