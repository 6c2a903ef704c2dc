import contextlib
import logging
import re

import pytest

from crosswind.engine.startup import start
from tests.support.reference import ReferenceBackend, decide, generate, running, write_config

BLOCK_BYTES = 1 << 20


class Hollow(ReferenceBackend):
    """Its own executor, which has memory for 100 blocks and runs nothing."""

    weight_bytes = 3 << 29
    bytes_per_block = BLOCK_BYTES
    budget = 100 * BLOCK_BYTES
    bytes_per_state = 4 * BLOCK_BYTES
    allocated = allocated_states = closed = None

    def executor(self, setup):
        return self

    def load(self):
        pass

    def cache_budget(self):
        return self.budget

    def allocate(self, *blocks):
        self.allocated = blocks

    def allocate_states(self, *slots):
        self.allocated_states = slots

    def load_adapter(self, slot, adapter):
        pass

    def close(self):
        self.closed = True


@pytest.fixture
def launch(tmp_path):
    def launch(backend=None, config=None, **options):
        return decide(write_config(tmp_path, **config or {}), backend or Hollow(), load_format="dummy", **options)

    return launch


@pytest.mark.parametrize(
    ("stored", "asked", "backend", "expected"),
    [
        ({"torch_dtype": "bfloat16"}, "auto", Hollow(), "bfloat16"),
        ({"dtype": "float16"}, "auto", Hollow(), "float16"),
        ({"dtype": "float32"}, "auto", Hollow(), "float32"),
        ({"dtype": "float64"}, "auto", Hollow(), "float32"),
        ({}, "auto", Hollow(), "float32"),
        ({"dtype": "float32"}, "auto", Hollow(accelerator=True), "float16"),
        ({"dtype": "bfloat16"}, "auto", Hollow(accelerator=True), "bfloat16"),
        ({"dtype": "bfloat16"}, "auto", Hollow(accelerator=True, dtypes=("float32", "float16")), "float16"),
        ({"dtype": "float16"}, "auto", Hollow(dtypes=("float32",)), "float32"),
        ({"dtype": "bfloat16"}, "half", Hollow(), "float16"),
        ({"dtype": "bfloat16"}, "float", Hollow(accelerator=True), "float32"),
    ],
)
def test_the_dtype(launch, stored, asked, backend, expected):
    assert launch(backend, stored, dtype=asked).setup.dtype == expected


@pytest.mark.parametrize(
    ("capabilities", "options", "message"),
    [
        ({"dtypes": ("float16",)}, {"dtype": "bfloat16"}, "no bfloat16. Set dtype to one of: float16"),
        ({"block_sizes": (128,)}, {"block_size": 16}, r"block_size .* \[128\]"),
        ({"swap": False}, {"preemption_mode": "swap"}, "cannot swap"),
        ({"paged_prefill": False}, {"enable_prefix_caching": True}, "enable_prefix_caching"),
        ({"paged_prefill": False}, {"enable_chunked_prefill": True}, "enable_chunked_prefill"),
        ({}, {"max_model_len": 257}, "at most 256"),
        ({}, {"enable_chunked_prefill": False, "max_num_batched_tokens": 255}, r"\(255\) is below max_model_len"),
    ],
)
def test_what_cannot_be_done_is_refused_before_weights_are_looked_for(tmp_path, capabilities, options, message):
    with pytest.raises(ValueError, match=message):
        decide(write_config(tmp_path), Hollow(**capabilities), **options)


@pytest.mark.slow
def test_an_unknown_family_is_told_the_nearest_known_ones(launch):
    with pytest.raises(ValueError, match=r"'qwen99_moe': .* does not know it.*--upgrade.* natively are .*qwen3_moe"):
        launch(config={"model_type": "qwen99_moe"})


@pytest.mark.parametrize("model_type", [None, ["llama"]], ids=str)
def test_a_model_must_have_a_type(launch, model_type):
    with pytest.raises(ValueError, match="must give model_type"):
        launch(config={"model_type": model_type})


def test_a_setting_that_a_family_lacks_points_to_the_fallback(launch):
    with pytest.raises(ValueError, match=r"hidden_act.*model_impl='transformers'"):
        launch(config={"hidden_act": "relu"})


def test_the_defaults_yield_to_the_backend(launch):
    decided = launch(Hollow(paged_prefill=False, block_sizes=(128,), max_num_seqs=7, max_num_batched_tokens=64))
    assert not decided.prefix_caching and not decided.chunked_prefill
    assert (decided.setup.block_size, decided.setup.max_num_seqs, decided.setup.max_num_batched_tokens) == (128, 7, 256)
    assert not start(decided).info.scores_prompts


def test_a_context_of_millions_has_to_be_asked_for(launch):
    endless = {"max_position_embeddings": 1 << 24}
    assert launch(config=endless).setup.max_model_len == 1 << 20
    assert launch(config=endless, max_model_len=1 << 22).setup.max_model_len == 1 << 22


def test_every_running_request_fits_in_a_step(launch):
    setup = launch(max_num_seqs=500, max_num_batched_tokens=300).setup
    assert setup.max_num_seqs == setup.max_logit_rows == 300


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, (100, 0)),
        ({"kv_cache_memory_bytes": 30 * BLOCK_BYTES + 5}, (30, 0)),
        ({"kv_cache_memory_bytes": 30 * BLOCK_BYTES, "num_gpu_blocks_override": 20}, (20, 0)),
        ({"preemption_mode": "swap", "swap_space": 0.25}, (100, 256)),
        ({"preemption_mode": "swap", "max_num_seqs": 2}, (100, 32)),
    ],
)
def test_the_size_of_the_cache(launch, options, blocks):
    backend = Hollow()
    start(launch(backend, **options))
    assert backend.allocated == blocks


MIXED_WINDOWS = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
RECURRENT = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"), 4),
}


def test_a_window_s_group_needs_blocks_only_for_the_window_and_one_step(launch):
    info = start(launch(config=MIXED_WINDOWS, max_num_batched_tokens=16, kv_cache_memory_bytes=13 * BLOCK_BYTES)).info
    assert (info.num_blocks, info.max_model_len) == (13, 10 * 16)


@pytest.mark.parametrize(("contract_version", "num_blocks"), [(2, 5), (3, 10)])
def test_the_override_counts_blocks_for_every_layer(launch, contract_version, num_blocks):
    info = start(launch(Hollow(contract_version=contract_version), MIXED_WINDOWS, num_gpu_blocks_override=5)).info
    assert (info.num_blocks, info.max_model_len) == (num_blocks, 5 * 16)


@pytest.mark.parametrize(
    ("options", "states", "blocks"),
    [
        ({}, (12, 0), (52, 0)),
        ({"max_num_seqs": 4, "kv_cache_memory_bytes": 1000 * BLOCK_BYTES}, (36, 0), (856, 0)),
        ({"max_num_seqs": 4, "enable_prefix_caching": False}, (5, 0), (80, 0)),
        ({"preemption_mode": "swap", "swap_space": 0.25}, (12, 32), (52, 128)),
        ({"num_gpu_blocks_override": 20}, (12, 0), (20, 0)),
        ({"max_model_len": 128}, (12, 0), (52, 0)),
    ],
)
def test_recurrent_state_takes_at_most_half_of_the_memory(launch, options, states, blocks):
    backend = Hollow()
    start(launch(backend, RECURRENT, **options))
    assert (backend.allocated_states, backend.allocated) == (states, blocks)


@pytest.mark.parametrize(
    ("config", "options", "expected"), [({}, {}, 1024), (RECURRENT, {}, 256), (RECURRENT, {"max_num_seqs": 700}, 700)]
)
def test_a_recurrent_model_runs_fewer_requests_by_default(launch, config, options, expected):
    assert launch(Hollow(max_num_seqs=1024), config, **options).setup.max_num_seqs == expected


def test_recurrent_state_makes_room_for_the_context_that_the_user_asks_for(launch):
    backend, config = Hollow(), RECURRENT | {"max_position_embeddings": 4096}
    start(launch(backend, config, max_model_len=80 * 16))
    assert (backend.allocated_states, backend.allocated) == ((5, 0), (80, 0))
    with pytest.raises(ValueError, match=f"set max_model_len to at most {88 * 16}"):
        start(launch(backend, config, max_model_len=88 * 16 + 1))


@pytest.mark.parametrize(("options", "expected"), [({}, 512), ({"max_num_batched_tokens": 2048}, None)])
def test_steps_are_shortened_for_streams_unless_the_user_has_chosen_their_length(launch, options, expected):
    assert start(launch(**options))._scheduler.config.max_prefill_tokens_while_streaming == expected


def test_a_context_that_the_cache_cannot_hold_is_lowered_and_can_be_filled(tmp_path, caplog):
    with running(write_config(tmp_path), load_format="dummy", num_gpu_blocks_override=2) as engine:
        assert engine.info.max_model_len == 32
        outputs = generate(engine, [[1] * 31, [2] * 5, [1] * 16], max_tokens=500)
    assert "lowered from 256 to 32" in caplog.text
    assert [(len(tokens), tokens[-1].finish_reason) for tokens in outputs] == [(n, "length") for n in (1, 27, 16)]


@pytest.mark.parametrize(
    ("budget", "message"), [(8 * BLOCK_BYTES, "max_model_len to at most 128"), (5, "no room"), (-(1 << 30), "no room")]
)
def test_a_context_that_was_asked_for_is_refused_instead_and_the_device_is_given_back(launch, budget, message):
    backend = Hollow()
    backend.budget = budget
    with pytest.raises(ValueError, match=message):
        start(launch(backend, max_model_len=129))
    assert backend.closed


def test_the_log_says_what_was_decided(launch, caplog):
    with caplog.at_level(logging.INFO, "crosswind"), contextlib.closing(start(launch(preemption_mode="swap"))):
        model, cache, ready = caplog.messages
    assert model.endswith("on reference in float32: 1.50 GiB of weights.")
    assert "100 device blocks of 16 tokens, and 4,096 host blocks" in cache
    assert cache.endswith("concurrency at 256 tokens a request: 6.2.")
    assert re.search(r"ready after \d+\.\d s", ready)
