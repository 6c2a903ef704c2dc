"""Masks that are derived from a string's earlier mask must equal llguidance's own."""

import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLParserLimits

from crosswind import StructuredOutputsParams
from crosswind.text.grammar import token_table
from crosswind.text.grammar.bitmask import compute_mask
from crosswind.text.grammar.checker import CheckedGrammar
from crosswind.text.grammar.constraint import Constraint
from crosswind.text.grammar.length_masks import LengthMasks, StringMask
from crosswind.text.grammar.matchers import GrammarMatchers
from crosswind.text.grammar.plain_strings import can_derive_masks
from crosswind.text.grammar.to_lark import GrammarWriter
from crosswind.text.grammar.token_table import ll_tokenizer, new_matcher

PIECES = [
    *(each.encode() for each in ['"', '"', '","', '":"', '"]', '"}', "a", "b", "aaa", "ab ab", "é", "你", "🌶", "\x7f"]),
    *(b"\xe4", b"\xbd\xa0", b"\\", rb"\"", rb"\n", rb"\/", rb"\u", b"00e9", rb"\ud83c", rb"\udf36"),
]
_draw = random.Random(0)
WORDS = sorted({b"".join(_draw.choices(PIECES, k=_draw.randint(1, 4))) for _ in range(1500)} | {b"a" * 12, *PIECES})
TABLE = [b"", *(bytes([byte]) for byte in range(255)), *(word for word in WORDS if len(word) > 1)]
TOKENIZER = ll_tokenizer(TABLE, len(TABLE), [0])


def spell(text):
    return [TABLE.index(bytes([byte])) for byte in text]


def string(longest, **more):
    return {"type": "string", "maxLength": longest, **more}


def row(*items):
    return {"type": "array", "prefixItems": list(items), "minItems": len(items), "items": False}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


PLAIN = [
    {"json": string(9)},
    {"json": string(5), "reasoning": ("a", "b")},
    {"json": row(*map(string, (0, 1, 2, 11, 12, 30)))},
    {"json": row(string(9, minLength=4), string(6, minLength=6), {"type": "string"}, string(7))},
    {"json": record(a={"anyOf": [string(8), {"type": "null"}]}, b=string(6)) | {"additionalProperties": string(4)}},
    {"json": row(string(8, pattern="^[ab é]*$"), {"enum": ["aaa", "é"]}, string(12, format="hostname"), string(7))},
    {"json": row({"$ref": "#/$defs/s", "minLength": 2}, {"$ref": "#/$defs/s"}) | {"$defs": {"s": string(9)}}},
    {"json": row(*(string(30, format=name) for name in ("email", "uri")), string(4, enum=["", "ab"]), string(9))},
    {"json": row(string(9), record(a=string(9)) | {"minProperties": 1})},  # the object is left to llguidance's %json
]
MISLEADING = [
    {"json": string(9, pattern="a$")},
    {"json": row({"type": "string", "pattern": "^.{0,3}[b ]*$"}, string(2))},
    {"json": {"anyOf": [row(string(9), {"const": 1}), row(string(4), string(4))]}},
    {"json": row({"enum": ["", "\x7f\x7f", "aaaaaa"]}, string(2))},
]


def compare(fields, trusted, monkeypatch, walks=12):
    """Random outputs with drafts. Returns how many masks were derived, and how many differ from llguidance's."""
    draw, derived, num_wrong, fill = random.Random(0), [], 0, LengthMasks.fill
    monkeypatch.setattr(LengthMasks, "fill", lambda *given: derived.append(fill(*given)) or derived[-1])
    source = GrammarWriter(TOKENIZER, {}).write(StructuredOutputsParams(**fields), False)
    request = SimpleNamespace(constraint=Constraint(CheckedGrammar(source, 0, trusted), None, []), stop_token_ids=[])
    matchers, start = GrammarMatchers(len(TABLE), [0], lambda: TABLE), new_matcher(TOKENIZER, source)
    masks = np.zeros((1, -(-len(TABLE) // 32)), np.int32)
    for _ in range(walks):
        state = matchers.start(request).result()
        for _ in range(60):
            reference = start.deep_copy()
            assert reference.consume_tokens(state.output) and not matchers.fill([state], masks)
            expected = compute_mask(reference)[: masks.shape[1]]
            num_wrong += not np.array_equal(masks[0], expected)
            allowed = np.flatnonzero(np.unpackbits(expected.view(np.uint8), bitorder="little")).tolist()
            unquoted = [token for token in allowed if b'"' not in TABLE[token]]
            if not (token := draw.choice((draw.random() < 0.8 and unquoted) or allowed)):
                break
            assert state.advance(token)
            if draw.random() < 0.15:
                state.rollback(min(draw.randint(1, 3), len(state.output)))
    matchers.close()
    return sum(derived), num_wrong


@pytest.mark.slow
@pytest.mark.parametrize("fields", PLAIN)
def test_derived_masks_are_exact(fields, monkeypatch):
    assert can_derive_masks(StructuredOutputsParams(**fields))
    num_derived, num_wrong = compare(fields, True, monkeypatch)
    assert num_derived and not num_wrong


@pytest.mark.slow
@pytest.mark.parametrize("fields", MISLEADING)
def test_a_schema_whose_derived_masks_would_be_wrong_is_left_to_llguidance(fields, monkeypatch):
    assert not can_derive_masks(StructuredOutputsParams(**fields))
    assert compare(fields, False, monkeypatch, walks=2) == (0, 0)
    assert compare(fields, True, monkeypatch)[1]


def test_no_mask_is_derived_from_that_of_a_lexer_which_another_request_broke(monkeypatch):
    source = GrammarWriter(TOKENIZER, {}).write(StructuredOutputsParams(json=row(string(5), string(900))), False)
    request = SimpleNamespace(constraint=Constraint(CheckedGrammar(source, 0, True), None, []), stop_token_ids=[])
    masks, reference = np.zeros((2, -(-len(TABLE) // 32)), np.int32), new_matcher(TOKENIZER, source)
    with closing(GrammarMatchers(len(TABLE), [0], lambda: TABLE)) as matchers:
        matchers._compiler._max_copies = 1
        with monkeypatch.context() as patch:
            patch.setattr(token_table, "LIMITS", LLParserLimits(max_lexer_states=600))
            short, long = (matchers.start(request).result() for _ in range(2))
        assert all(map(short.advance, spell(b'["'))) and all(map(long.advance, spell(b'["","')))
        while not (failures := matchers.fill([short, long], masks)):
            assert long.advance(*spell(b"a"))
            short.rollback(1)  # so that each step asks llguidance
            assert short.advance(*spell(b'"'))
        assert failures[0]().result() is short and not matchers.fill([short], masks)
    assert reference.consume_tokens(short.output)
    assert np.array_equal(masks[0], compute_mask(reference)[: masks.shape[1]])


def test_no_mask_is_derived_after_a_draft_that_is_too_long():
    length_masks, mask = LengthMasks(TOKENIZER, TABLE), np.full(-(-len(TABLE) // 32), -1, np.int32)
    filled = [length_masks.fill(StringMask(mask, 2, 0), spell(b"a" * count), mask.copy()) for count in (2, 3, 99)]
    assert filled == [True, False, False]
