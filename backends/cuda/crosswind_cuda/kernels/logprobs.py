"""Each sampled token's `token_rank`, and the likeliest tokens. The tiles' maxima from sampling say where to look."""

import triton
import triton.language as tl
from torch import Tensor

from crosswind_cuda.kernels.launch import launch, launch_dependents, wait_for_previous
from crosswind_cuda.kernels.sampling import RECORD_WORDS, SUMMARY, TILE, load_logits

MAX_TOP = 20
REPORT_WORDS = 1 + 2 * MAX_TOP
"""For each row: the `token_rank`, and then pairs of a token and the bits of its logprob, best first."""

_RECORD, _REPORT, _INF = tl.constexpr(RECORD_WORDS), tl.constexpr(REPORT_WORDS), tl.constexpr(float("inf"))


@triton.jit
def _top_logprobs(
    logits: tl.tensor,
    records: tl.tensor,
    summaries: tl.tensor,
    results: tl.tensor,
    reports: tl.tensor,
    VOCAB: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    launch_dependents()
    index, tiles = tl.program_id(0), tl.arange(0, BLOCK)
    row, report = logits + index.to(tl.int64) * VOCAB, reports + index * _REPORT
    count, summary = tl.load(records + index * _RECORD + 8), summaries + (index * TILES + tiles) * SUMMARY
    wait_for_previous()
    if count >= 0:
        lses, maxima = tl.load(summary + 1, tiles < TILES, -_INF), tl.load(summary + 4, tiles < TILES, -_INF)
        max_lse = tl.max(lses)
        log_total = tl.log(tl.sum(tl.exp(lses - max_lse)))
        logit, likelier = tl.load(row + tl.load(results + index * 2)).to(tl.float32), tl.zeros((TILE,), tl.int32)
        if logit < tl.max(maxima):
            for first in tl.range(0, VOCAB, TILE, loop_unroll_factor=4):
                likelier += load_logits(row, first + tl.arange(0, TILE), VOCAB) > logit
        tl.store(report, tl.sum(likelier) + 1)

        # `maxima` holds each tile's best logit that is not yet listed. Equal logits are listed in order of token.
        last_value, last_token = tl.full((), _INF, tl.float32), tl.full((), -1, tl.int32)
        for place in range(count):
            value = tl.max(maxima)
            tile = tl.min(tl.where(maxima == value, tiles, TILES - 1))
            tokens = tile * TILE + tl.arange(0, TILE)
            values = load_logits(row, tokens, VOCAB)
            unlisted = (values == value) & (tokens > tl.where(value < last_value, -1, last_token))
            last_value, last_token = value, tl.min(tl.where(unlisted, tokens, VOCAB - 1))
            later = (values < value) | ((values == value) & (tokens > last_token))
            maxima = tl.where(tiles == tile, tl.max(tl.where(later, values, -_INF)), maxima)
            tl.store(report + 1 + 2 * place, last_token)
            tl.store(report + 2 + 2 * place, (value - max_lse - log_total).to(tl.int32, bitcast=True))


def top_logprobs(logits: Tensor, records: Tensor, summaries: Tensor, results: Tensor, reports: Tensor) -> None:
    """Fills `reports` after `draw`, for the rows whose records ask for it. `logits` are the model's own."""
    (rows, vocab), tiles = logits.shape, summaries.shape[1]
    sizes = (vocab, tiles, triton.next_power_of_2(tiles))
    launch(_top_logprobs, (rows,), logits, records, summaries, results, reports, *sizes, num_warps=8)
