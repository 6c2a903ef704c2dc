"""Whole generations through the engine, and so through `submit`, with whatever it fuses or replays."""

from crosswind.conformance.asks import PLAIN, SPECIAL, Ask, Generations
from crosswind.conformance.checkpoints import POISON
from crosswind.conformance.harness import MAX_SEQUENCES, Harness, expect
from crosswind.conformance.parts.forward_tensor import LONG_CONTEXT, SHARED_PREFIX


def check_generation(trial: Harness) -> None:
    with trial.start() as running:
        run = Generations(trial, running)
        with trial.case("one request at a time"):
            for settings in (*PLAIN, *SPECIAL):
                run.generate(run.asks([13], [settings], max_tokens=5))
        with trial.case("requests that come and go"):
            asks = run.asks(trial.random.integers(1, 20, MAX_SEQUENCES + 5).tolist(), PLAIN)
            run.generate([ask._replace(max_tokens=1 + index % 7) for index, ask in enumerate(asks)])
        if not running.setup.spec.tied_head:
            with trial.case("a request whose logits are NaN fails alone"):
                run.generate([Ask([5, POISON, 5], PLAIN[2], 4), *run.asks([6, 20], PLAIN)], failing=[0])
        if trial.thorough:
            with trial.case("a long context"):
                run.generate(run.asks([LONG_CONTEXT, 3], PLAIN, max_tokens=4))
            with trial.case("many requests that share a long prefix"):
                trial.require("paged_prefill")
                run.generate(run.asks(range(1, 19), PLAIN, max_tokens=4, prefix=SHARED_PREFIX))
    with trial.case("chunked prefill, prefix hits and prompt logprobs"):
        _chunks_and_hits(trial)
    for mode in ("recompute", "swap"):
        with trial.case(f"preemption by {mode}"):
            _preemption(trial, mode)


def _chunks_and_hits(trial: Harness) -> None:
    trial.require("paged_prefill")
    with trial.start(max_num_batched_tokens=37, max_num_seqs=4) as running:
        run = Generations(trial, running)
        asks = run.asks([0, 50, 1, 9, 23], (*SPECIAL, *PLAIN), prefix=max(trial.block_size, 32))
        run.generate([*asks, *run.asks([45], [{"temperature": 0, "prompt_logprobs": 2}])])
        run.generate(asks[:2])
        expect(running.engine.stats().prefix_hits, "no request hit the prefix cache, so that went untested.")


def _preemption(trial: Harness, mode: str) -> None:
    """Four requests all but fill the cache, and then each needs another block. Two steps are in flight."""
    if mode == "swap":
        trial.require("swap")
    blocks = -(-32 // trial.block_size)
    length = blocks * trial.block_size
    with trial.start(
        preemption_mode=mode,
        swap_space=1 / 16,
        num_gpu_blocks_override=4 * blocks + 1,
        max_model_len=2 * length,
        max_num_seqs=4,
        enable_prefix_caching=False,
        async_scheduling=True,
    ) as running:
        run = Generations(trial, running)
        run.generate(run.asks([length - 3] * 4, (*PLAIN[:2], *SPECIAL), max_tokens=10))
        expect(running.engine.stats().preemptions, "no request was preempted, so that went untested.")
