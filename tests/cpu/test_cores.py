import os

import pytest

from crosswind_cpu.cores import default_threads

V2 = {"proc/self/cgroup": "0::/pods/a\n", "sys/fs/cgroup/pods/a/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "4:memory:/x\n2:cpu,cpuacct:/docker/a\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000\n",
}
SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 6},{n % 6 + 6}" for n in range(12)}


@pytest.mark.parametrize(
    ("files", "environment", "expected"),
    [
        ({}, {}, 8),
        (SIBLINGS, {}, 6),
        (V2, {}, 8),
        (V2 | {"sys/fs/cgroup/pods/a/cpu.max": "350000 100000\n"}, {}, 3),
        (V2 | {"sys/fs/cgroup/pods/cpu.max": "200000 100000\n"}, {}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000\n"}, {}, 1),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, {}, 8),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, {}, 4),
        ({}, {"LOCAL_WORLD_SIZE": "3"}, 2),
        ({}, {"LOCAL_WORLD_SIZE": "16"}, 1),
        ({}, {"OMP_NUM_THREADS": "3,1", "LOCAL_WORLD_SIZE": "8"}, 3),
        ({}, {"OMP_NUM_THREADS": "64"}, 8),
        ({}, {"OMP_NUM_THREADS": "many"}, 8),
    ],
)
def test_threads_follow_affinity_quota_and_ranks(tmp_path, monkeypatch, files, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, 2), ({"OMP_NUM_THREADS": "8"}, 2), ({"LOCAL_WORLD_SIZE": "2"}, 4)]
)
def test_the_ranks_of_one_model_share_the_cores_of_their_machine(tmp_path, monkeypatch, environment, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    assert default_threads(tmp_path, ranks=4) == expected
