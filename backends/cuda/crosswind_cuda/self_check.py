"""Compares the kernels with the reference ops at start-up, on the GPUs that they have not been tested on."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from crosswind.backend import AttentionSpec, DecoderSpec, LayerSpec, Rope, RowTable, Sampling, Setup, Step, WeightFormat
from crosswind.runtime import TorchExecutor

PROMPT_TOKENS, DECODED_TOKENS = 40, 5
TOLERANCE = 0.08  # of a row of logits. Sound kernels differ by about 0.01 in bfloat16, and by 0.04 on gpt-oss
MAX_DIFFERENT_TOKENS = 2  # of `PROMPT_TOKENS` samples. Rounding may change a token at a near tie

MakeExecutor = Callable[[Setup], TorchExecutor]


def why_kernels_fail(setup: Setup, kernels: MakeExecutor, reference: MakeExecutor) -> str | None:
    """Runs the sampler, and one random layer of each kind. The real model then finds its kernels compiled."""
    small = _small_setup(setup)
    expected, expected_tokens = _run(reference(small))
    try:
        actual, tokens = _run(kernels(small))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"A Triton kernel failed on this GPU: {error!r}"
    if (tokens != expected_tokens).sum() > MAX_DIFFERENT_TOKENS:
        return "The Triton sampler's tokens differ from the reference's on this GPU."
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # The lower quartile, because rounding sends some tokens to other experts.
    worst = torch.stack([part.quantile(0.25) for part in errors.split(PROMPT_TOKENS)]).max().item()
    return (
        None
        if worst < TOLERANCE
        else f"The Triton kernels' logits differ from the reference's by {worst:.0%} on this GPU."
    )


def _small_setup(setup: Setup) -> Setup:
    spec, weight_format = setup.spec, setup.weight_format
    if setup.architecture != "decoder":  # transformers' modules use the kernels for attention and sampling
        heads, rope = (spec.num_heads, spec.num_kv_heads, spec.head_size), Rope((0.0,) * (spec.head_size // 2))
        spec = DecoderSpec(spec.vocab_size, 1024, 256, 1, *heads, spec.max_positions, 1e-6, rope)
    if weight_format and type(weight_format).random is WeightFormat.random:
        weight_format = None
    return replace(
        setup,
        config=replace(setup.config, load_format="dummy", enforce_eager=True, cpu_offload_gb=0),
        # Scaled embeddings would hide the layers' errors.
        whole=replace(spec.with_layers(dict.fromkeys(_comparable_layers(spec))), embedding_scale=1.0),
        architecture="decoder",
        weight_format=weight_format,
        max_model_len=PROMPT_TOKENS + DECODED_TOKENS,
        pooling=None,
        draft_head=None,
        rank=0,
        ranks=1,
        stage=0,
        stages=1,
        split_cache=False,
    )


def _comparable_layers(spec: DecoderSpec) -> Iterator[LayerSpec]:
    for layer in spec.layers:
        if layer.ngrams:  # the real table may fill most of the card
            yield replace(layer, ngrams=replace(layer.ngrams, rows=1024, stored_shards=1))
        elif not isinstance(layer.mixer, AttentionSpec):
            yield layer
        elif layer.mixer.kv_source is None:  # a layer that reads another's cache has the kernels of its source
            # At Gemma 4's scale of 1, random weights give scores so large that rounding would exceed the tolerance.
            yield replace(layer, mixer=replace(layer.mixer, scale=None))


@torch.inference_mode()
def _run(executor: TorchExecutor) -> tuple[Tensor, Tensor]:
    """The logits of a prompt and then of single tokens, and the result of `_sample`."""
    setup, logits = executor.setup, []
    rows, blocks = RowTable(setup), list(range(-(-setup.max_model_len // setup.block_size)))
    try:
        executor.load()
        executor.cache.allocate(len(blocks), 0)
        for start, count in [(0, PROMPT_TOKENS), *((start, 1) for start in range(PROMPT_TOKENS, setup.max_model_len))]:
            step = Step([0], [start], [count], [count], new_blocks=[(0, 0, blocks)])  # recurrent state is in slot 0
            _, layout, _ = rows.apply(step, executor.history)
            input_ids = executor.to_device(layout.position_ids % setup.spec.vocab_size)
            logits.append(executor.runner.forward_tensor(executor.make_batch(input_ids, layout)).float().cpu())
        return torch.cat(logits), _sample(executor)
    finally:
        executor.close()


def _sample(executor: TorchExecutor) -> Tensor:
    """Greedy and seeded tokens, with filters and penalties. Every executor draws them from the same logits."""
    count, generator = PROMPT_TOKENS, torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(count, executor.setup.spec.vocab_size, generator=generator)
    executor.history[0, :count] = logits.argmax(dim=1)  # so that the penalties change the result
    zeros, ones = np.zeros(count, np.int64), np.ones(count, np.float32)
    sampling = Sampling(
        executor.history,
        rows=zeros,
        positions=zeros + count,
        prompt_lengths=zeros,
        seeds=np.arange(count),
        temperature=np.resize(np.array([0, 1], np.float32), count),
        top_k=zeros + 20,
        top_p=0.9 * ones,
        min_p=0.01 * ones,
        repetition_penalty=1.2 * ones,
        presence_penalty=0.5 * ones,
        frequency_penalty=0.5 * ones,
        num_top=zeros - 1,
        plain=False,
    )
    return executor.runner.sample(logits.to(executor.history.device), sampling).token_ids.cpu()
