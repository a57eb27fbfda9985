import os

import pytest

from fusewright.targets.cpu.generation import runtime_library

PROCESSORS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
ALL = len(PROCESSORS)
on_linux = pytest.mark.skipif(ALL < 2, reason="needs Linux and two processors")


def counts(root, files):
    """The default and the most threads, on a system that has only these files."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return [runtime_library().count_threads(wanted, bytes(root)) for wanted in (None, 10**30)]


def test_this_machine():
    default, most = (runtime_library().count_threads(wanted) for wanted in (None, 10_000))
    assert 1 <= default <= most <= os.cpu_count() and runtime_library().count_threads(1) == 1


@on_linux
def test_the_default_counts_physical_cores_and_a_request_may_reach_the_logical_ones(tmp_path):
    path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    pairs = [PROCESSORS[start : start + 2] for start in range(0, ALL, 2)]
    files = {path.format(number): ",".join(map(str, pair)) for pair in pairs for number in pair}
    assert counts(tmp_path, files) == [len(pairs), ALL]


@on_linux
@pytest.mark.parametrize(
    ("listing", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "max 100000"}, ALL),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "100000 100000", "a/cpu.max": "400000 100000"}, 1),
        ("0::/a/b", {"a/c/cpu.max": "100000 100000", "a/b/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("5:cpuset:/x\n4:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": 1000, "cpu/a/cpu.cfs_period_us": 1000}, 1),
        ("4:cpu:/docker/1", {"cpu/cpu.cfs_quota_us": 1000, "cpu/cpu.cfs_period_us": 1000}, 1),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, ALL),
    ],
)
def test_the_least_quota_of_the_enclosing_groups_holds(listing, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": listing}
    assert counts(tmp_path, files) == [expected, expected]
