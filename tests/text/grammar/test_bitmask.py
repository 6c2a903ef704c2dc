import numpy as np
from llguidance import LLMatcher

from crosswind.text.grammar import bitmask
from crosswind.text.grammar.token_table import ll_tokenizer, new_matcher


def test_masks_are_the_same_from_the_pool_and_from_the_callers_thread(monkeypatch):
    monkeypatch.setattr(bitmask, "REMEASURE_INTERVAL", 2)
    tokenizer = ll_tokenizer([bytes([code]) for code in range(128)], 128, [0])
    rows = [(new_matcher(tokenizer, LLMatcher.grammar_from_regex(f"{chr(97 + row)}|z")), 9 - row) for row in range(9)]
    pooled, in_pool = [], bitmask.fill_next_token_bitmask_par
    monkeypatch.setattr(bitmask, "fill_next_token_bitmask_par", lambda *given: pooled.append(in_pool(*given)))
    filler = bitmask.BitmaskFiller(threads=2)
    filler._seconds[True] = 1e6  # so that only every other batch goes there
    for _ in range(4):
        masks = np.zeros((10, 4), np.int32)
        filler.fill(rows, masks)
        allowed = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
        assert np.argwhere(allowed).tolist() == [[row, code] for row in range(1, 10) for code in (106 - row, 122)]
    assert len(pooled) == 2


def test_the_pool_leaves_the_rows_that_it_has_no_time_for():
    tokenizer = ll_tokenizer([bytes([code]) for code in range(128)], 128, [0])
    rows = [(new_matcher(tokenizer, LLMatcher.grammar_from_regex("a")), row) for row in range(20)]
    filler, masks = bitmask.BitmaskFiller(threads=2), np.zeros((20, 4), np.int32)
    filler._seconds[False] = 1e6
    late = [row for _, row in filler.fill(rows, masks, deadline=0)]
    assert late == np.flatnonzero(~masks.any(axis=1)).tolist() and len(late) == 13
