"""Whole generations through the engine, and so through `submit`, with whatever it fuses or replays."""

from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.harness import MAX_SEQUENCES, Harness, expect
from crosswind.conformance.parts.forward_tensor import LONG_CONTEXT, SHARED_PREFIX
from crosswind.conformance.requests import PLAIN, SPECIAL, CheckedRequest, GenerationChecker


def check_generation(harness: Harness) -> None:
    with harness.start() as running:
        run = GenerationChecker(harness, running)
        with harness.case("one request at a time"):
            for settings in (*PLAIN, *SPECIAL):
                run.generate(run.requests([13], [settings], max_tokens=5))
        with harness.case("requests that come and go"):
            requests = run.requests(harness.random.integers(1, 20, MAX_SEQUENCES + 5).tolist(), PLAIN)
            run.generate([request._replace(max_tokens=1 + index % 7) for index, request in enumerate(requests)])
        if not running.setup.spec.tied_head:
            with harness.case("a request whose logits are NaN fails alone"):
                run.generate([CheckedRequest([5, POISON, 5], PLAIN[2], 4), *run.requests([6, 20], PLAIN)], failing=[0])
        if harness.thorough:
            with harness.case("a long context"):
                run.generate(run.requests([LONG_CONTEXT, 3], PLAIN, max_tokens=4))
            with harness.case("many requests that share a long prefix"):
                harness.require("paged_prefill")
                run.generate(run.requests(range(1, 19), PLAIN, max_tokens=4, prefix=SHARED_PREFIX))
    with harness.case("chunked prefill, prefix hits and prompt logprobs"):
        check_chunks_and_hits(harness)
    for mode in ("recompute", "swap"):
        with harness.case(f"preemption by {mode}"):
            check_preemption(harness, mode)


def check_chunks_and_hits(harness: Harness) -> None:
    harness.require("paged_prefill")
    with harness.start(max_num_batched_tokens=37, max_num_seqs=4) as running:
        run = GenerationChecker(harness, running)
        requests = run.requests([0, 50, 1, 9, 23], (*SPECIAL, *PLAIN), prefix=max(harness.block_size, 32))
        run.generate([*requests, *run.requests([45], [{"temperature": 0, "prompt_logprobs": 2}])])
        run.generate(requests[:2])
        expect(running.engine.stats().prefix_hits, "no request hit the prefix cache, so that went untested.")


def check_preemption(harness: Harness, mode: str) -> None:
    """Four requests almost fill the cache, and then each needs another block. Two steps are in flight."""
    if mode == "swap":
        harness.require("swap")
    blocks = -(-32 // harness.block_size)
    length = blocks * harness.block_size
    with harness.start(
        preemption_mode=mode,
        swap_space=1 / 16,
        num_gpu_blocks_override=4 * blocks + 1,
        max_model_len=2 * length,
        max_num_seqs=4,
        enable_prefix_caching=False,
        async_scheduling=True,
    ) as running:
        run = GenerationChecker(harness, running)
        run.generate(run.requests([length - 3] * 4, (*PLAIN[:2], *SPECIAL), max_tokens=10))
        expect(running.engine.stats().preemptions, "no request was preempted, so that went untested.")
