"""The frozen plugins on today's code. plugins/run_tests.sh installs them, and then runs this file.

Each model here ran on the first release's backends, and must still run on them, or be refused as it was then.
"""

import subprocess
import sys

import pytest

from crosswind.backend.registry import installed
from tests.support.architectures import VOCAB_SIZE, tiny_config, write_architecture
from tests.support.checkpoints import write_tiny
from tests.support.front_end import cpu_llm, greedy
from tests.support.oracle import Oracle
from tests.support.reference import decide, edit_config, random_prompts

BACKENDS = ("overrides", "template")
MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}


def assert_follows(oracle, folder, device, *lengths):
    """Returns the length of the context."""
    prompts = random_prompts(*lengths, vocab_size=VOCAB_SIZE)
    with cpu_llm(str(folder), device=device, skip_tokenizer_init=True, max_num_batched_tokens=24) as llm:
        for output in llm.generate(prompts, greedy(max_tokens=4, logprobs=0, ignore_eos=True), use_tqdm=False):
            (choice,) = output.outputs
            logprobs = [row[token].logprob for token, row in zip(choice.token_ids, choice.logprobs, strict=True)]
            oracle.assert_greedy(output.prompt_token_ids, choice.token_ids, logprobs)
        return llm.info.max_model_len


@pytest.mark.parametrize("device", BACKENDS)
def test_crosswind_check_passes(device):
    """The JAX plugin's own tests run its check."""
    done = subprocess.run(
        [sys.executable, "-m", "crosswind", "check", "--device", device], capture_output=True, text=True
    )
    assert done.returncode == 0 and " 0 failed, 0 skipped" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("device", BACKENDS)
def test_gemma_3_still_runs_through_transformers(tmp_path, device):
    write_architecture(tmp_path, "gemma3_text", **MIXED_WINDOWS)
    assert decide(tmp_path, installed().backends[device], device=device).setup.architecture == "transformers"
    assert_follows(Oracle(tmp_path), tmp_path, device, 5, 61, 19)


@pytest.mark.parametrize("device", BACKENDS)
def test_qwen2_with_mixed_windows_still_runs_with_its_context_cut_to_the_window(tmp_path, device):
    write_tiny(tmp_path, "qwen2", use_sliding_window=True, sliding_window=40, max_window_layers=1)
    assert decide(tmp_path, installed().backends[device], device=device).setup.architecture == "decoder"
    assert assert_follows(Oracle(tmp_path), tmp_path, device, 5, 35) == 40


@pytest.mark.parametrize("device", BACKENDS)
def test_gemma_2_is_still_refused(tmp_path, device):
    tiny_config("gemma2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"soft.cap"):
        decide(tmp_path, installed().backends[device], device=device)


@pytest.mark.parametrize("device", [*BACKENDS, "cpu"])
def test_the_plugins_family_follows_transformers(tmp_path, device):
    oracle = Oracle(write_tiny(tmp_path, "llama"))
    edit_config(tmp_path, model_type="vendor_llama")
    assert_follows(oracle, tmp_path, device, 5, 61)
