"""Which devices replicas get, and the commands that must reach them all."""

import asyncio
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crosswind import AsyncLLM, EngineError, SamplingParams
from crosswind.backend.registry import installed
from crosswind.engine.startup.replicas import local_replicas, replica_config
from crosswind.llm import engine_client
from crosswind.llm.commands import UpdateWeight
from tests.support.cards import VISIBLE, CardBackend, install_cards, take_records
from tests.support.reference import ReferenceBackend, decide, write_config
from tests.support.server import PATIENCE


@pytest.fixture
def model(tmp_path, monkeypatch):
    install_cards(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(installed().backends, "card", CardBackend())
    monkeypatch.delenv(VISIBLE, raising=False)
    return write_config(tmp_path, vocab_size=300)


def launch(model, **options):
    return decide(model, CardBackend(), load_format="dummy", **options)


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, ["0,1", "2,3"]), ("7,5,GPU-a,GPU-b,9", ["5,7", "GPU-a,GPU-b"])]
)
def test_each_replica_gets_devices_of_its_own_among_the_visible_ones(model, monkeypatch, visible, expected):
    if visible:
        monkeypatch.setenv(VISIBLE, visible)
    config, environments = local_replicas(launch(model, tensor_parallel_size=2), 2)
    assert [environment[VISIBLE] for environment in environments] == expected and config.device == "card"


def test_replicas_share_a_device_only_when_asked_to(model, monkeypatch):
    with pytest.raises(ValueError, match="3 replicas need 6 card devices, but this process sees 4"):
        local_replicas(launch(model, tensor_parallel_size=2), 3)
    config, environments = local_replicas(launch(model, distributed_collectives="gloo", gpu_memory_utilization=0.8), 5)
    assert [environment[VISIBLE] for environment in environments] == list("01230")
    assert config.gpu_memory_utilization == 0.4
    monkeypatch.setitem(installed().backends, "reference", backend := ReferenceBackend(accelerator=True))
    with pytest.raises(ValueError, match="would all use the first"):
        local_replicas(decide(model, backend, load_format="dummy"), 2)


def test_replicas_get_the_commit_that_was_downloaded_here(model):
    local, snapshot = launch(model), Path("cache/models--team--model/snapshots", "a" * 40)
    config = replace(local.setup.config, model="team/model", revision="main")
    assert (
        replica_config(replace(local, setup=replace(local.setup, config=config, folder=snapshot))).revision == "a" * 40
    )
    assert replica_config(local).revision is None


@pytest.mark.parametrize(("backend", "remedy"), [("ray", "ray start --head"), ("external_launcher", "Leave out")])
def test_replicas_need_a_cluster_on_ray_and_no_other_launcher(model, monkeypatch, backend, remedy):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match=remedy):
        AsyncLLM(model, data_parallel_size=2, distributed_executor_backend=backend)


@pytest.mark.slow
def test_commands_reach_every_replica_even_a_restarted_one_and_the_client_ends_when_none_can_restart(model):
    async def cached_tokens(llm, first_token):
        return (await anext(llm.generate([first_token] * 70, SamplingParams(max_tokens=1)))).num_cached_tokens

    async def run(llm):
        assert [await cached_tokens(llm, token) > 0 for token in (200, 201, 201, 200)] == [False, False, True, True]
        assert [engine.stats.prefix_queries for engine in llm._client.engines] == [140, 140]
        assert await llm.reset_prefix_cache()
        assert [await cached_tokens(llm, token) for token in (200, 201)] == [0, 0]
        assert [engine.stats.prefix_queries for engine in llm._client.engines] == [210, 210]
        assert llm.stats().prefix_queries == 420

        kept, killed = take_records(model)
        os.kill(killed["pid"], signal.SIGKILL)
        assert await llm._client.call(UpdateWeight("head", np.array([7]))) is None
        assert "no such weight" in str(await llm._client.call(UpdateWeight("wrong", np.array([8]))))
        while not all(engine.is_up for engine in llm._client.engines):
            await asyncio.sleep(0.05)
        assert not await llm.is_sleeping()  # it is answered after the replay
        (restarted,) = take_records(model)
        assert [(model / f"weight-{each['pid']}").read_text() for each in (kept, restarted)] == ["head [7]"] * 2

        (model / "broken").touch()
        for record in (kept, restarted):
            os.kill(record["pid"], signal.SIGKILL)
        while not llm._client.ended:
            with pytest.raises(EngineError):
                await cached_tokens(llm, 200)
            await asyncio.sleep(0.05)
        with pytest.raises(EngineError, match=r"none could be restarted\. The card is broken"):
            await llm.check_health()

    with AsyncLLM(model, device="card", load_format="dummy", skip_tokenizer_init=True, data_parallel_size=2) as llm:
        asyncio.run(asyncio.wait_for(run(llm), PATIENCE))


@pytest.mark.slow
def test_a_restart_that_hangs_is_tried_again_and_one_that_finds_other_files_is_refused(model, monkeypatch):
    monkeypatch.setattr(engine_client, "FIRST_RESTART_SECONDS", 0.01)
    monkeypatch.setattr(engine_client.logger, "error", lambda text, *values: errors.append(text % values))
    errors = []

    async def wait_until(condition):
        while not condition():
            await llm.check_health()
            await asyncio.sleep(0.05)

    async def run():
        (model / "hang").touch()
        os.kill(take_records(model)[0]["pid"], signal.SIGKILL)
        await wait_until(lambda: errors and all(engine.is_up for engine in llm._client.engines))
        assert "It was not ready after" in errors[1] and not (model / "hang").exists()

        write_config(model, vocab_size=301)
        errors.clear()
        os.kill(take_records(model)[0]["pid"], signal.SIGKILL)
        await wait_until(lambda: len(errors) > 1)
        assert "config.json on" in errors[1] and "needs the same version" in errors[1]

    options = {"device": "card", "load_format": "dummy", "skip_tokenizer_init": True}
    with AsyncLLM(model, data_parallel_size=2, step_timeout=0.1, **options) as llm:
        asyncio.run(asyncio.wait_for(run(), PATIENCE))
