"""How ranks find each other and join torch.distributed. Imports torch only when called, after `Worker.configure`."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

Meeting = Path | tuple[str, int]
"""On one node a file in a private folder, which needs no socket; across nodes, the address of rank 0's store."""

PATIENCE = timedelta(minutes=30)
"""How long a rank waits for the others. It first does so after reading its weights, which may take them far longer."""

_hosted: list[Any] = []  # a store serves only as long as it is referred to


def host(ranks: int, address: str) -> Meeting:
    """Left to itself, torch's store would listen on every interface."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    _hosted.append(TCPStore(address, port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach()))
    return address, port


def join(meeting: Meeting, collectives: str, rank: int, ranks: int) -> None:
    import torch
    from torch.distributed import FileStore, TCPStore, init_process_group  # type: ignore[attr-defined]

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
    store: Any
    if isinstance(meeting, Path):
        store = FileStore(str(meeting), ranks)
    else:
        store = _hosted[0] if rank == 0 else TCPStore(*meeting, ranks)
    store.set_timeout(PATIENCE)  # NCCL's ranks meet at their first collective, under the store's own time-out
    init_process_group(collectives, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
