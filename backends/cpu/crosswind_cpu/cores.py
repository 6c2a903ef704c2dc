"""How many threads this process should compute on."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def default_threads(root: Path = Path("/"), ranks: int = 1) -> int:
    """One for each core that the process may run on and has the quota for, divided between the ranks."""
    cores = min([_physical_cores(root), *_quotas(root)])
    processes = _int_from_env("LOCAL_WORLD_SIZE") or ranks
    # It overrides the division by LOCAL_WORLD_SIZE. Our own ranks only inherit it, so they still divide the cores.
    if requested := _int_from_env("OMP_NUM_THREADS"):
        return max(1, min(requested, cores // min(ranks, processes)))
    return max(1, cores // processes)


def _physical_cores(root: Path) -> int:
    """Hyperthreads count once: one thread keeps a core's multipliers busy."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})


def _quotas(root: Path) -> Iterator[int]:
    """The limits, in whole cores, of this process's control groups and of all above them, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        path = PurePosixPath(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _read(folder / name).split()]
            if len(words) == 2 and words[0].isdigit():  # no limit is "max", or -1
                yield int(words[0]) // int(words[1])


def _int_from_env(variable: str) -> int:
    value = os.environ.get(variable, "").partition(",")[0].strip()
    return int(value) if value.isdecimal() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
