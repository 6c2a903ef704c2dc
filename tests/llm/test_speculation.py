"""SmolLM2-360M with drafts from n-grams and from SmolLM2-135M, in float32."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare

from crosswind import SamplingParams, StructuredOutputsParams
from crosswind.config import EngineConfig
from crosswind.engine.startup import prepare
from crosswind.llm.offline import InternalLLM
from tests.support.checkpoints import SMOLLM2
from tests.support.front_end import greedy
from tests.support.oracle import Oracle

pytestmark = pytest.mark.slow

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROW = '{"city": "Oslo", "country": "Norway", "rank": 12}\n'
PROMPT = ROW * 2 + '{"'  # left to itself, the model copies the row
CASES = {
    "logprobs": greedy(max_tokens=18, logprobs=2),
    "a stop string": greedy(stop="Norw"),
    "a stop token": greedy(stop_token_ids=[33], max_tokens=24),  # "1"
    "min_tokens": greedy(stop_token_ids=[1002], min_tokens=8),  # '",'
    "penalties": greedy(repetition_penalty=1.3, frequency_penalty=2, presence_penalty=2, max_tokens=20),
    "a grammar": greedy(structured_outputs=StructuredOutputsParams(regex=r'city": "Oslo", "country": "[A-M]\w{3}"\}')),
    "a grammar that cannot roll back": greedy(
        structured_outputs=StructuredOutputsParams(grammar='start: head "!"\nhead[\tstop=","]: /[^!]*/')
    ),
    "bad words": greedy(bad_words=["Norway"]),
    "a seed": SamplingParams(temperature=1.2, top_p=0.95, seed=3),
}


def start(**options):
    """It speculates in a batch of any size, so that the cases can run together."""
    launch = prepare(EngineConfig.from_options(model=TARGET, device="cpu", dtype="float32", **options))
    return InternalLLM(replace(launch, capabilities=replace(launch.capabilities, max_speculating_seqs=1000)))


def complete(llm):
    outputs = llm.generate([PROMPT] * len(CASES), list(CASES.values()), use_tqdm=False)
    return {case: output.outputs[0] for case, output in zip(CASES, outputs, strict=True)}


@pytest.fixture(scope="module")
def plain():
    with start(num_gpu_blocks_override=64) as llm:
        return complete(llm)


def test_each_case_changes_the_copy(plain):
    copy = plain["logprobs"]
    assert ROW[2:].startswith(copy.text)
    assert [plain[case].finish_reason for case in ("a stop string", "a stop token", "a grammar")] == ["stop"] * 3
    for case in ("min_tokens", "penalties", "a grammar", "bad words"):
        assert any(own != copied for own, copied in zip(plain[case].token_ids, copy.token_ids, strict=False)), case


@pytest.mark.parametrize(
    ("drafts", "options"),
    [
        ("[ngram]", {"preemption_mode": "swap", "async_scheduling": True}),
        (SMOLLM2, {"preemption_mode": "recompute"}),
    ],
    ids=["ngram", "model"],
)
def test_outputs_are_as_without_drafts_even_under_preemption(plain, drafts, options):
    with start(speculative_model=drafts, block_size=16, num_gpu_blocks_override=13, **options) as llm:
        drafted, stats = complete(llm), llm.stats()
    for case, expected in plain.items():
        got = drafted[case]
        assert (got.token_ids, got.text, got.stop_reason) == (expected.token_ids, expected.text, expected.stop_reason)
        assert got.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=2e-3), case
    for got, expected in zip(drafted["logprobs"].logprobs, plain["logprobs"].logprobs, strict=True):
        assert list(got) == list(expected)
    assert stats.preemptions and stats.used_blocks == 0
    assert stats.draft_tokens > stats.accepted_tokens > sum(len(each.token_ids) for each in plain.values()) / 3


def test_sampled_outputs_keep_the_distribution_of_transformers():
    """The second and third tokens come from the step that verifies. Each has two candidates, so there are 8 outputs."""
    count, params = 200, {"top_k": 2, "max_tokens": 3, "temperature": 1.5}
    with start(speculative_model=SMOLLM2, num_gpu_blocks_override=256, max_num_seqs=64, block_size=8) as llm:
        prompt = llm.get_tokenizer().encode("My favourite thing about the open sea is that")
        (output,) = llm.generate([prompt], SamplingParams(n=count, seed=0, **params), use_tqdm=False)
        stats = llm.stats()
    assert stats.accepted_tokens > count / 5 and stats.draft_tokens - stats.accepted_tokens > count / 10

    oracle, chances = Oracle(TARGET), {(): 1.0}
    for _ in range(3):
        with torch.inference_mode():
            logits = oracle.model(torch.tensor([[*prompt, *start] for start in chances])).logits[:, -1]
        best, token_ids = logits.topk(2)
        following = (best / params["temperature"]).softmax(-1)
        chances = {
            (*start, int(token_ids[row, place])): chance * float(following[row, place])
            for (row, (start, chance)), place in itertools.product(enumerate(chances.items()), range(2))
        }
    seen = Counter(tuple(choice.token_ids) for choice in output.outputs)
    assert seen.keys() <= chances.keys()
    assert sum(chance * count < 5 for chance in chances.values()) <= 1  # as Cochran's rule allows
    expected = torch.tensor(list(chances.values()), dtype=torch.float64)
    assert chisquare([seen[key] for key in chances], count * expected / expected.sum()).pvalue > 1e-3
