"""Whatever is accepted for vLLM's sake works, or says that it does nothing."""

import os
import re

import pytest

from crosswind import LLM, vllm_options
from crosswind.config import EngineConfig
from crosswind.entrypoints import flags, serve
from crosswind.entrypoints.openai.vllm_flags import IGNORED_SWITCHES, IGNORED_WITH_A_VALUE
from crosswind.entrypoints.parser import Parser
from tests.support import public_surface
from tests.support.logged import logged_warnings


@pytest.fixture
def warnings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
    vllm_options.warn_ignored.cache_clear()
    with logged_warnings() as messages:
        yield messages


@pytest.fixture(scope="module")
def parser():
    serve.add_arguments(parser := Parser())
    return parser


def read_server_flags(parser, *words):
    args = parser.read(["--model", "m", *words])
    return serve.read_settings(args), EngineConfig.from_options(**flags.engine_options(args))


def test_every_ignored_option_is_named_once(warnings):
    options = dict.fromkeys(sorted(vllm_options.IGNORED_OPTIONS), 1)
    assert EngineConfig.from_options(model="m", **dict.fromkeys(options)) == EngineConfig("m") and not warnings
    for _ in range(2):
        assert EngineConfig.from_options(model="m", **options) == EngineConfig("m")
    assert warnings == [f"No effect in Crosswind: {', '.join(options)}."]


def test_every_refused_option_is_named():
    for name in vllm_options.UNSUPPORTED_OPTIONS:
        with pytest.raises(ValueError, match=name):
            EngineConfig.from_options(model="m", **{name: "on"})


def test_switches_lists_and_short_flags_are_read_as_vllm_reads_them(parser, warnings):
    words = "--numa-bind --numa-bind-nodes 0 1 -cc.mode 3 -ac.backend=X -dcp 1 --no-enable-scale-out --nnodes 1"
    words += " --spec-method ngram --spec-tokens 2 --device-memory-utilization 0.5"
    expected = EngineConfig("m", speculative_model="[ngram]", num_speculative_tokens=2, gpu_memory_utilization=0.5)
    assert read_server_flags(parser, *words.split())[1] == expected
    assert warnings == ["No effect in Crosswind: numa_bind, numa_bind_nodes, compilation_config, attention_config."]
    with pytest.raises(ValueError, match="does not support masked_token_ids"):
        read_server_flags(parser, "--masked-token-ids", "1", "2")


def test_ignored_entries_of_an_option_are_named(warnings):
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "enforce_eager": True}
    EngineConfig.from_options(
        model="m", speculative_config=speculation, structured_outputs_config={"backend": "outlines"}
    )
    assert "structured_outputs_config" in warnings[0] and "enforce_eager in speculative_config" in warnings[1]


def test_a_command_line_of_vllm_ascend(parser, warnings):
    tuning = '{"enable_cpu_binding": true, "eplb_config": {"dynamic_eplb": true}, "enable_sparse_sfa_c8": false}'
    words = ["--quantization", "ascend", "--additional-config", tuning, "--decode-context-parallel-size", "1"]
    assert read_server_flags(parser, *words)[1] == EngineConfig("m", quantization="ascend")
    assert warnings == [
        "No effect in Crosswind: enable_cpu_binding in additional_config, eplb_config in additional_config."
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--additional-config", '{"enable_sparse_sfa_c8": true}'], "enable_sparse_sfa_c8 .* an int8 KV cache"),
        (["--additional-config.rl_config.enable_batch_invariant", "true"], "support rl_config.enable_batch_invariant"),
        (["--additional-config", '{"hamming_sparse": {"new": 1}}'], "does not know hamming_sparse.new"),
        (["--additional-config", '{"kv_cache_dtype": "int8"}'], "does not know kv_cache_dtype"),
        (["--additional-config", '{"rl_config": true}'], "additional_config.rl_config must be an object"),
        (["--additional-config", "{'refresh': True}"], "additional_config must be an object"),
    ],
)
def test_a_key_of_additional_config_that_may_affect_results_is_refused(parser, words, message):
    with pytest.raises(ValueError, match=message):
        read_server_flags(parser, *words)


@pytest.mark.parametrize(
    "words", [*([flag] for flag in IGNORED_SWITCHES), *([flag, "1"] for flag in IGNORED_WITH_A_VALUE)]
)
def test_every_ignored_flag_of_the_server_is_named(parser, warnings, words):
    assert read_server_flags(parser, *words) == read_server_flags(parser)
    (warning,) = warnings
    assert f"No effect in Crosswind: {words[0]}." in warning


def test_the_flags_that_serve_a_hybrid_vision_model_as_text_are_accepted(parser, warnings):
    words = "--language-model-only", "--limit-mm-per-prompt", '{"image": 0, "video": 2}', "--mamba-cache-mode", "align"
    _, config = read_server_flags(parser, *words)
    assert config.language_model_only and config.max_images == 0 and not config.takes_images
    assert warnings == ["No effect in Crosswind: mamba_cache_mode."]


def test_a_flag_that_works_only_in_the_server_gets_no_warning_there(parser, warnings):
    settings, _ = read_server_flags(parser, "--disable-log-stats", "--disable-log-requests")
    assert settings.disable_log_stats and settings.disable_log_requests and not warnings


@pytest.mark.parametrize(
    ("name", "refused", "accepted"),
    [
        ("VLLM_BATCH_INVARIANT", "1", "0"),
        ("VLLM_ENFORCE_STRICT_TOOL_CALLING", "False", "True"),
        ("VLLM_MODEL_REDIRECT_PATH", "redirects.json", ""),
    ],
)
def test_a_variable_that_affects_results_is_refused(monkeypatch, warnings, name, refused, accepted):
    monkeypatch.setenv(name, refused)
    with pytest.raises(ValueError, match=f"does not support {name}.*Unset it"):
        LLM("./no/such/model")
    monkeypatch.setenv(name, accepted)
    assert EngineConfig.from_options(model="m") == EngineConfig("m") and not warnings


def test_other_variables_are_named_without_their_values(monkeypatch, warnings):
    for name in ("VLLM_API_KEY", "VLLM_MAX_N_SEQUENCES", "VLLM_OF_A_LATER_RELEASE"):
        monkeypatch.setenv(name, "secret")
    EngineConfig.from_options(model="m")
    assert warnings == ["No effect in Crosswind: VLLM_MAX_N_SEQUENCES (use --max-n), VLLM_OF_A_LATER_RELEASE."]


def test_only_the_server_limits_images_by_default_and_vllms_variable_is_read(parser, monkeypatch, warnings):
    def limits(*words, name="max_image_pixels"):
        args = parser.read(["--model", "m", *words])
        in_python = EngineConfig.from_options(**flags.engine_options(args))
        return getattr(serve.read_config(args, serve.read_settings(args)), name), getattr(in_python, name)

    assert limits() == (None, None) and limits(name="max_image_memory") == (256, None)
    assert limits("--max-image-memory", "0", name="max_image_memory") == (0, 0)
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "9")
    assert limits() == (9, 9) and limits("--max-image-pixels", "7") == (7, 7) and not warnings
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "many")
    with pytest.raises(ValueError, match="VLLM_MAX_IMAGE_PIXELS must be a whole number"):
        limits()


def test_the_tables_of_variables_name_what_the_source_has(parser):
    read = re.findall(r"\bVLLM_(\w+)", " ".join(public_surface.variables()))
    assert sorted(vllm_options.READ_VARIABLES) == read
    assert set(vllm_options.VARIABLE_FLAGS.values()) <= parser.actions.keys()
