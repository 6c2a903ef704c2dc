from dataclasses import replace

import pytest

from crosswind.distributed.messages import WorkerLocation
from crosswind.distributed.placement import place_worker
from tests.support.reference import ReferenceBackend, decide, write_config

VISIBLE = "CUDA_VISIBLE_DEVICES"


def sharded(folder, ranks, *backends, **options):
    return decide(folder, *backends, load_format="dummy", tensor_parallel_size=ranks, **options).executor


@pytest.mark.parametrize(
    ("shape", "ranks", "sizes"),
    [
        ({"num_attention_heads": 9, "num_key_value_heads": 3}, 2, "1, 3"),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 6, "1, 2, 4, 12"),
        ({"num_attention_heads": 8, "intermediate_size": 36}, 8, "1, 2, 4"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tmp_path, shape, ranks, sizes):
    with pytest.raises(ValueError, match=rf"tensor_parallel_size={ranks} .* These sizes do: {sizes}\."):
        sharded(write_config(tmp_path, head_dim=8, **shape), ranks)


def test_more_ranks_than_devices_are_refused_unless_they_may_share(tmp_path):
    two_devices = ReferenceBackend(devices=2)
    with pytest.raises(ValueError, match="sees 2 reference devices"):
        sharded(write_config(tmp_path), 4, two_devices)
    sharing = sharded(tmp_path, 4, two_devices, distributed_collectives="gloo", gpu_memory_utilization=0.8)
    assert sharing.setup.config.gpu_memory_utilization == 0.4


def test_on_one_host_each_rank_opens_its_own_device_and_keeps_to_loopback(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    placements = [place_worker(rank, [WorkerLocation()] * 3, 8, VISIBLE) for rank in range(3)]
    assert [own.device_index for own in placements] == [0, 1, 2]
    for _, environment in placements:
        assert environment["LOCAL_WORLD_SIZE"] == "3" and VISIBLE not in environment
        assert {environment[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL", "HCCL")} <= {"lo", "lo0"}


def test_across_nodes_a_rank_sees_its_neighbours_devices_and_uses_its_nodes_network(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    here, there = WorkerLocation("a", "192.0.2.1", "eth0"), WorkerLocation("b", "192.0.2.2", "bond1")
    locations = [replace(here, device="10"), replace(there, device="5"), replace(here, device="2")]
    placements = [place_worker(rank, locations, 1, VISIBLE) for rank in range(3)]
    assert [(index, own[VISIBLE], own["GLOO_SOCKET_IFNAME"]) for index, own in placements] == [
        (1, "2,10", "eth0"),
        (0, "5", "bond1"),
        (0, "2,10", "eth0"),
    ]
