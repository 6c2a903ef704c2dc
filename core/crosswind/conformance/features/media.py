"""Prompts with media items, against the PyTorch defaults on the CPU in float32, which take one whole prompt at a time.

The items hold ready embeddings, laid out as an image's would be. No tower is loaded. A tower uses only one op of the
backend, `rotate_patches`, which is checked by itself.
"""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from crosswind.backend import Admission, Executor, MediaItem, RowTable, Setup, Step, Vision
from crosswind.conformance.draws import Draw
from crosswind.conformance.harness import Harness, expect_close
from crosswind.conformance.requests import run_to_end
from crosswind.engine.messages import NewRequest, Token
from crosswind.engine.startup import start
from crosswind.runtime import Ops, TorchExecutor, TorchModelRunner
from crosswind.sampling_params import SamplingParams

STEP_TOKENS, MAX_LENGTH = 64, 256
GRIDS = (5, 9), (7, 3)
TOWER_HEADS, TOWER_HEAD_SIZE = 16, 72  # Qwen's. The size is not a power of two, so a kernel needs a mask.
GREEDY: dict[str, Any] = {"temperature": 0, "logprobs": 5}


def check_media(harness: Harness, bidirectional: bool = False) -> None:
    """With `bidirectional`, an item's tokens attend both ways. Without, they have M-RoPE's positions."""
    step_tokens = STEP_TOKENS if harness.capabilities.paged_prefill else MAX_LENGTH
    launch = harness.prepare(max_model_len=MAX_LENGTH, max_num_batched_tokens=step_tokens)
    spec = launch.setup.whole
    vision = Vision(STEP_TOKENS, mrope_axes=tuple(index % 3 for index in range(spec.head_size // 2)))
    if bidirectional:
        vision = Vision(STEP_TOKENS, bidirectional_layers=frozenset(range(spec.num_layers)))
    setup = replace(launch.setup, vision=vision)
    executor = harness.registry.backends[launch.device].executor(setup)

    def request(request_id: int, text_length: int) -> NewRequest:
        media, position = [], text_length
        for rows, columns in GRIDS:
            item = MediaItem.from_embeddings(position, harness.random.normal(size=(rows * columns, spec.hidden_size)))
            media.append(replace(item, bidirectional=True) if bidirectional else replace(item, grid=(rows, columns)))
            position = item.end + 3
        prompt = harness.tokens(position, setup).tolist()
        return NewRequest(request_id, prompt, SamplingParams(**GREEDY), 0, max_tokens=4, media=tuple(media))

    launch = replace(launch, setup=setup, executor=executor)
    with closing(start(launch)) as engine:
        with harness.case("two items in each prompt, in chunks and then decoding"):
            requests = [request(0, 2), request(1, 50)]
            requests.append(replace(requests[1], request_id=2, media=()))
            tokens = [token for step in run_to_end(engine, requests) for token in step.tokens]
            for each in requests:
                _check_tokens(harness, setup, each, [token for token in tokens if token.request_id == each.request_id])
        if harness.capabilities.paged_prefill:
            with harness.case("other tokens after cached items"):
                first = requests[1]
                prompt = first.prompt_token_ids[: first.media[-1].end] + harness.tokens(5, setup).tolist()
                second = replace(first, request_id=3, prompt_token_ids=prompt)
                tokens = [token for step in run_to_end(engine, [second]) for token in step.tokens]
                _check_tokens(harness, setup, second, tokens)
        if not bidirectional and isinstance(executor.runner, TorchModelRunner):
            with harness.case("rotate_patches"):
                _check_rotate_patches(harness, executor, executor.runner.decoder.ops)


@torch.inference_mode()
def _check_rotate_patches(harness: Harness, executor: Executor[Any], ops: Ops) -> None:
    """The queries and keys are a view of one tensor that also holds the values, as in a tower."""
    qkv = harness.random.standard_normal((math.prod(GRIDS[0]), 3 * TOWER_HEADS, TOWER_HEAD_SIZE), np.float32)
    angles = np.tile(harness.random.uniform(0, 100, (len(qkv), TOWER_HEAD_SIZE // 2)).astype(np.float32), 2)
    heads, cos, sin = qkv[:, : 2 * TOWER_HEADS], np.cos(angles), np.sin(angles)
    first, second = np.split(heads, 2, axis=2)
    rotated = heads * cos[:, None] + np.concatenate([-second, first], axis=2) * sin[:, None]
    expected = np.concatenate([rotated, qkv[:, 2 * TOWER_HEADS :]], axis=1)

    on_device = executor.to_device(qkv.copy()).to(getattr(torch, harness.dtype))
    output = ops.rotate_patches(on_device[:, : 2 * TOWER_HEADS], executor.to_device(cos), executor.to_device(sin))
    actual = executor.to_host(torch.cat([output, on_device[:, 2 * TOWER_HEADS :]], dim=1).flatten(1))
    expect_close(actual, expected.reshape(len(qkv), -1), harness.bound, "each patch's queries, keys and values")


def _check_tokens(harness: Harness, setup: Setup, request: NewRequest, tokens: list[Token]) -> None:
    prompt = request.prompt_token_ids
    token_ids = [*prompt, *(token.token_id for token in tokens)]
    logits = _reference_logits(setup, request, token_ids[:-1], len(tokens))
    for position, (row, token) in enumerate(zip(logits, tokens, strict=True), len(prompt)):
        draw = Draw(row, GREEDY, request.seed, token_ids, len(prompt), position)
        draw.check_report(token.token_id, token.logprob, token.top, harness.tolerance(row))


@torch.inference_mode()
def _reference_logits(setup: Setup, request: NewRequest, token_ids: list[int], count: int) -> NDArray[np.float32]:
    setup = replace(setup, dtype="float32", split_cache=False, max_num_batched_tokens=MAX_LENGTH)
    blocks = list(range(-(-MAX_LENGTH // setup.block_size)))
    admitted = [Admission(0, token_ids, len(token_ids), request.params, seed=0, media=request.media)]
    _, layout, _ = RowTable(setup).apply(Step([0], [0], [len(token_ids)], [count], admitted, [(0, 0, blocks)]), None)
    with closing(TorchExecutor(setup, "cpu")) as executor:
        executor.load()
        executor.allocate(len(blocks), 0)
        return executor.runner.forward_tensor(executor.make_batch(torch.tensor(token_ids), layout)).numpy()
