"""Clears up after a private Ray: `python -m crosswind.distributed.janitor`, as `cluster.connect` starts it.

When Ray's owner is killed, its agents try for a minute to report that, and hold the owner's output open meanwhile.
"""

import os
import select
import shutil
import sys
from contextlib import suppress

import psutil

from crosswind.distributed.process import PARENT_CHECK_SECONDS


def main() -> None:
    """Notes what the parent starts from now on, and kills that once the parent hangs up or dies."""
    parent, folder, descriptor = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    started: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess, ConnectionError):
        owner = psutil.Process(parent)
        earlier = set(owner.children(recursive=True))
        os.write(descriptor, b"!")
        while os.getppid() == parent and not select.select([descriptor], [], [], PARENT_CHECK_SECONDS)[0]:
            started = {process for process in started if process.is_running()}
            started |= set(owner.children(recursive=True)) - earlier
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
