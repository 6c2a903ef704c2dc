import dataclasses
import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from crosswind.backend.registry import Registry
from crosswind.config import OPTION_NAMES, EngineConfig
from crosswind.entrypoints import flags, generate, serve
from crosswind.entrypoints.parser import Parser
from crosswind.options import option
from tests.support import options_page
from tests.support.any_input import fuzz, json_values, spliced
from tests.support.reference import ReferenceBackend


def parse(*words):
    parser = Parser(prog="test")
    generate.add_arguments(parser)
    return parser.read([str(word) for word in words])


def options(*words):
    given = flags.engine_options(parse("model", "prompt", *words))
    assert given.pop("model") == "model"
    return given


def test_only_what_is_given_becomes_an_option():
    assert options() == {}
    words = "--max_model_len=4K --swap-space 0.5 --dtype half --enforce_eager --no-enable-prefix-caching --seed -3"
    assert options(*words.split()) == {
        "max_model_len": 4096,
        "swap_space": 0.5,
        "dtype": "half",
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "seed": -3,
    }


def test_a_flag_may_hold_json_and_have_a_short_form():
    given = options("--hf-overrides", '{"rope_theta": 5e5}', "-tp", 2, "-q", "awq")
    assert given == {"hf_overrides": {"rope_theta": 5e5}, "tensor_parallel_size": 2, "quantization": "awq"}
    with pytest.raises(ValueError, match="hf_overrides must be a dict"):
        EngineConfig("m", **options("--hf-overrides", "{rope_theta: 5}"))


def test_a_json_object_may_be_given_key_by_key():
    words = "--limit_mm_per_prompt.image 0 --hf-overrides.text_config.head_dim=64 --seed 1 --hf-overrides.dtype half"
    assert options(*words.split()) == {
        "limit_mm_per_prompt": {"image": 0},
        "hf_overrides": {"text_config": {"head_dim": 64}, "dtype": "half"},
        "seed": 1,
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--hf-override.a 1", "Did you mean --hf-overrides?"),
        ("--tokenizer.a 1", "takes no JSON object"),
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides.a --seed 1", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "both a value and keys"),
        ("--hf-overrides={} --hf-overrides.a 1", "either whole or key by key"),
    ],
)
def test_a_dotted_flag_that_cannot_be_read_is_refused(capsys, words, cause):
    with pytest.raises(SystemExit):
        options(*words.split())
    assert cause in capsys.readouterr().err


def test_help_lists_every_option(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    shown = capsys.readouterr().out
    assert all("--" + name.replace("_", "-") in shown for name in OPTION_NAMES if name != "model")


def test_prompts_may_stand_between_flags_or_look_like_them():
    assert parse("m", "a_b", "--top_k", 1, "c").prompts == ["a_b", "c"]
    assert parse("m", "--top_k", 1, "--", "--not_a_flag").prompts == ["--not_a_flag"]
    assert parse("m", "--foo_bar is a flag").prompts == ["--foo_bar is a flag"]
    assert parse("m", "a", "--stop=--a_b").stop == ["--a_b"]


def test_a_backends_options_are_flags(monkeypatch):
    @dataclasses.dataclass
    class Options:
        toy_lanes: int | None = option(None, "Up to 100% of them.")

    backend = ReferenceBackend("toy")
    backend.options = Options
    monkeypatch.setattr(flags, "installed", lambda: Registry(backends={"toy": backend}))
    assert options("--toy-lanes", 4) == {"toy_lanes": 4}


def test_vllms_flags_are_ignored_or_refused_as_its_options_are():
    harmless = flags.engine_options(parse("--disable-log-stats", "m", "p", "-tp", 1, "--num-scheduler-steps", 8))
    assert EngineConfig.from_options(**harmless) == EngineConfig("m")
    with pytest.raises(ValueError, match="decode_context_parallel_size=2"):
        EngineConfig.from_options(model="m", **options("--decode-context-parallel-size", 2))


def test_vllms_switches_take_no_value_and_its_context_may_be_auto():
    given = options("--fully-sharded-loras", "--no-calculate-kv-scales", "--max-model-len", "auto")
    assert EngineConfig.from_options(model="m", **given) == EngineConfig("m")
    with pytest.raises(ValueError, match="calculate_kv_scales=True"):
        EngineConfig.from_options(model="m", **options("--calculate-kv-scales"))
    with pytest.raises(ValueError, match="max_num_seqs must be a whole number, not 'auto'"):
        EngineConfig.from_options(model="m", **options("--max-num-seqs", "auto"))


def test_a_config_file_gives_flags_that_the_command_line_overrides(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "model: from/file\nmax-model-len: 64\nmax_num_seqs: 2\nenable-prefix-caching: false\nenforce_eager: true\n"
        "revision:\nstop: [a, b]\nignore-eos: false\n"
    )
    args = parse("--config", path, "prompt", "--max-num-seqs", 3)
    assert flags.engine_options(args) == {
        "model": "from/file",
        "max_model_len": 64,
        "max_num_seqs": 3,
        "enable_prefix_caching": False,
        "enforce_eager": True,
    }
    assert (args.prompts, flags.sampling_options(args)) == (["prompt"], {"stop": ["a", "b"]})
    assert parse("other", "prompt", "--config", path).model == "other"


def test_texts_in_a_config_file_stay_as_they_were_written(tmp_path):
    (path := tmp_path / "config.yaml").write_text("model: 1.10\nrevision: 0123456\nstop: [no, 12:30]\nseed: 0x10")
    args = parse("--config", path, "prompt")
    assert (args.model, args.revision, args.stop, args.seed) == ("1.10", "0123456", ["no", "12:30"], 16)


def test_the_options_page_is_current():
    assert options_page.PAGE.read_text(encoding="utf-8") == options_page.render(), options_page.__doc__


KEYS = ["model", "config", "help", "stop", "dtype", "seed", "max-model-len", "hf_overrides", "enforce-eager", "api-key"]
KEYS += ["port", "lora-modules", "allowed-origins", "chat-template", "enable-reasoning", "swap-space", "", "a b", "é"]
YAML = ("- ", ": ", "\n", "  ", "[", "]", "{", "}", ", ", "&a ", "*a", "!!binary ", "!!set ", "!!int ", "-x")


@pytest.mark.slow
@fuzz
@given(
    text=st.dictionaries(st.sampled_from(KEYS), json_values(), max_size=2).map(json.dumps)
    | st.tuples(st.sampled_from(KEYS), spliced(*YAML, "2020-01-02", "2020-13-01", "seed", "1", "no", ".inf")).map(
        ": ".join
    )
)
@example("hf_overrides: &a [*a]")
@example("hf_overrides: {2020-01-02: 1}")
@example("seed:\n" + "- " * 2000)
def test_any_config_file_gives_settings_or_a_refusal(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(text, encoding="utf-8")
    parser = Parser(prog="test")
    serve.add_arguments(parser)
    try:
        args = parser.read(["--model", "m", "--config", str(path)])
        serve.read_settings(args), EngineConfig.from_options(**flags.engine_options(args))
    except SystemExit as exit:
        assert exit.code == 2
    except ValueError:
        pass


JSON_FLAGS = ["--hf-overrides", "--limit_mm_per_prompt", "--speculative-config", "-sc", "-cc", "--mm-processor-kwargs"]
JSON_FLAGS += [
    "--override-generation-config",
    "--default-chat-template-kwargs",
    "--structured-outputs-config",
    "--seed",
]
JSON_KEYS = ["image", "count", "method", "model", "num_speculative_tokens", "size", "temperature", "backend", "-", ""]
DOTTED_FLAGS = st.tuples(
    st.sampled_from(JSON_FLAGS),
    st.lists(st.sampled_from(JSON_KEYS), min_size=1, max_size=2).map(".".join),
    json_values(st.sampled_from(JSON_KEYS)).map(json.dumps) | spliced(*'[]{}":,-=', "mtp", "NaN", "9" * 5000, "\udc80"),
)


@pytest.mark.slow
@settings(fuzz, max_examples=30)
@given(st.lists(DOTTED_FLAGS, min_size=1, max_size=3))
@example([("--hf-overrides", "a." * 5000 + "a", "1")])
@example([("--hf-overrides", "a", "[" * 5000)])
def test_any_dotted_flags_give_settings_or_a_refusal(dotted):
    parser = Parser(prog="test")
    serve.add_arguments(parser)
    try:
        args = parser.read(["--model", "m", *(f"{flag}.{key}={value}" for flag, key, value in dotted)])
        serve.read_settings(args), EngineConfig.from_options(**flags.engine_options(args))
    except SystemExit as exit:
        assert exit.code == 2
    except ValueError as error:
        assert re.search(r"[a-z]_[a-z]|--[a-z]|seed|temperature", str(error)), "It names no option."
