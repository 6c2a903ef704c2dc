"""From parameters to masks, with small tokenizers of both kinds and no model."""

import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from crosswind import SamplingParams
from crosswind.config import EngineConfig
from crosswind.text.grammar import compiler, slow_masks
from crosswind.text.grammar.lark_syntax import json_layout
from crosswind.text.grammar.matchers import GrammarMatchers
from crosswind.text.grammar.token_table import token_table
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.grammars import CallGrammars, Tool
from tests.support.chatglm import write_tokenizer
from tests.support.front_end import BOS, EOS, KINDS, UNK, input_processor, tokenizer

VOCABULARY = 1000  # the model's, which is padded
THINK = ("<think>", "</think>")
HAS_A = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
HAS_B = {"type": "object", "properties": {"b": {"const": 2}}, "required": ["b"]}
STRICT_TOOLS = [Tool("f", HAS_A, True), Tool('g"', None, True)]
STRICT = {"grammar": CallGrammars(STRICT_TOOLS, (), True, json_layout(None), {"<s>": BOS}).free_text()}


class Harness:
    def __init__(self, words):
        self.words = words
        self.input_processor = input_processor(words)
        self.matchers = GrammarMatchers(VOCABULARY, self.input_processor.eos_ids, lambda: token_table(words))
        self.single_bytes = {words.token_bytes[token]: token for token in range(len(words.hf))}

    def start(self, prompt="the", **fields):
        (prepared,) = self.input_processor.read([prompt], [SamplingParams(**fields)])
        return self.matchers.start(prepared.requests[0]).result()

    def allowed(self, *matchers):
        masks = np.full((len(matchers), 32), 0x55, np.int32)
        assert not self.matchers.fill(matchers, masks)
        return [np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist() for mask in masks]

    def spell(self, text):
        return [self.single_bytes[bytes([byte])] for byte in text.encode()]

    def accepts(self, text, prompt="the", **structure):
        matcher = self.start(prompt, structured_outputs=structure)
        tokens = self.spell(text) if isinstance(text, str) else text
        return all(map(matcher.advance, tokens)) and EOS in self.allowed(matcher)[0]

    def random_texts(self, structure, count=8):
        """Texts that come of drawing evenly among what is allowed, all in one batch."""
        draw, running = random.Random(0), [self.start(structured_outputs=structure) for _ in range(count)]
        while running:
            for matcher, allowed in list(zip(running, self.allowed(*running), strict=True)):
                if (token := draw.choice(allowed)) in self.input_processor.eos_ids:
                    running.remove(matcher)
                    yield b"".join(map(self.words.visible_bytes.__getitem__, matcher.output)).decode()
                else:
                    assert self.words.visible_bytes[token] and matcher.advance(token)

    def close(self):
        self.matchers.close()
        self.input_processor.close()


@pytest.fixture(scope="module")
def harnesses(tmp_path_factory):
    made = []

    @functools.cache
    def make(kind):
        if kind == "chatglm":
            write_tokenizer(folder := tmp_path_factory.mktemp(kind))
            (folder / "config.json").write_text('{"model_type": "chatglm"}')
        made.append(Harness(Tokenizer.load(EngineConfig(str(folder))) if kind == "chatglm" else tokenizer(kind)))
        return made[-1]

    yield make
    for harness in made:
        harness.close()


@pytest.fixture
def harness(harnesses):
    return harnesses("byte-level")


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("chatglm", marks=pytest.mark.slow)])
def test_every_way_through_the_masks_has_the_format(harnesses, kind):
    harness = harnesses(kind)
    schema = {"type": "array", "items": {"type": "string", "maxLength": 7}, "minItems": 1, "maxItems": 2}
    for text in harness.random_texts({"json": schema}):
        jsonschema.validate(json.loads(text), schema)
    assert all(
        re.fullmatch(r"( the|你好)+/[0-9]{2}", text)
        for text in harness.random_texts({"regex": r"( the|你好){1,3}/\d\d"})
    )
    choices = ["", "a", "a dog", '"\\\n\x7f🌶']
    assert set(harness.random_texts({"choice": choices}, 60)) == set(choices)


@pytest.mark.parametrize(
    ("structure", "good", "bad"),
    [
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))", "((x)"),
        ({"grammar": 'root ::= pair+\npair ::= [a-c] "=" [0-9]'}, "a=1c=2", "d=1"),
        ({"json_object": True}, '{"a": [1, {}]}', "[1]"),
        ({"json": "true"}, "[1]", "[1"),
        ({"json": HAS_A}, '{"a":1}', '{"a":1,"z":0}'),
        ({"json": {"items": {"$ref": "#/$defs/A"}, "$defs": {"A": HAS_A}}}, '[{"a":1}]', '[{"a":1,"z":0}]'),
        ({"json": HAS_A | {"additionalProperties": True}}, '{"a":1,"z":0}', '{"z":0}'),
        ({"json": HAS_A | {"required": ["a", "z"]}}, '{"a":1,"z":0}', '{"a":1}'),
        ({"json": {"allOf": [HAS_A, HAS_B]}}, '{"a":1,"b":2}', '{"a":1}'),
        ({"json": HAS_A | {"anyOf": [HAS_B]}}, '{"a":1,"b":2}', '{"a":1}'),
        (STRICT, 'So:<c>{"name": "f", "arguments": {"a": 1}}</c>.', '<c>{"name": "f", "arguments": {"a": 2}}</c>'),
        (STRICT, '{"name":"ff","parameters":{"z":0}} "name": "f"', '{"name":"f","parameters":{}}'),
        (
            STRICT,
            r'{"name":"f","arguments":{"a":1}};{"name":"g\"","arguments":{}}',
            r'"name":"g\"","arguments":{"z":0}',
        ),
        (STRICT, [BOS, BOS], [UNK]),
        ({"regex": ""}, "", "a"),
        ({"json_object": True}, '{\n  "a": 1\n}', '{"a":  1}'),
        ({"json_object": True}, "{\n" + " " * 8 + "}", "{\n" + " " * 9 + "}"),
        ({"json_object": True}, "{}", "{}\n"),
        ({"json_object": True, "disable_any_whitespace": True}, '{"a": 1, "b": 2}', '{"a":1}'),
        ({"json_object": True, "whitespace_pattern": " {1,3}"}, '{"a":   1}', '{\n"a":1}'),
        ({"choice": ["a"], "reasoning": THINK}, "<think>b </thin 你</think>\n\na", "<think>b</think>b"),
        ({"choice": ["a"], "reasoning": THINK}, "a", "<think>a"),
        ({"json_object": True, "reasoning": THINK}, "<think></think>{}", "<think></think></think>{}"),
    ],
)
def test_a_format_accepts_one_text_and_not_the_other(harness, structure, good, bad):
    assert harness.accepts(good, **structure) and not harness.accepts(bad, **structure)


def test_reasoning_that_the_prompt_has_opened_must_be_closed(harness):
    structure = {"prompt": "the <think>\n", "choice": ["a"], "reasoning": THINK}
    assert harness.accepts("hm</think>a", **structure) and not harness.accepts("a", **structure)


def test_special_tokens_are_matched_by_name_and_never_as_text(harness):
    a, b = harness.spell("ab")
    assert harness.accepts([BOS, b, UNK, a], choice=["a"], reasoning=("<s>", "<unk>"))
    assert harness.accepts([a, BOS], grammar='start: "a" <s>')
    assert not harness.accepts([BOS], regex=".*")


def test_stop_tokens_may_come_only_where_the_grammar_may_end_and_an_ignored_eos_changes_nothing(harness):
    a, b = harness.spell("ab")
    matcher = harness.start(structured_outputs={"regex": "ab?"}, stop_token_ids=[999])
    assert harness.allowed(matcher) == [[a]] and not matcher.advance(EOS)
    assert matcher.advance(a) and set(harness.allowed(matcher)[0]) == {b, EOS, 999}
    assert matcher.advance(EOS) and matcher.advance(b) and harness.allowed(matcher) == [[EOS, 999]]


def test_drafts_leave_no_trace(harness):
    draw = random.Random(0)
    fields = {"structured_outputs": {"regex": "(ab|ba?c){1,9}"}, "bad_words": ["cb"]}
    plain, tried = harness.start(**fields), harness.start(**fields)
    for _ in range(40):
        tried.rollback(sum(map(tried.advance, draw.choices([*harness.spell("abcd"), EOS], k=12))))
        allowed, after_drafts = harness.allowed(plain, tried)
        assert allowed == after_drafts
        token = draw.choice(allowed)
        assert plain.advance(token) and tried.advance(token)


def test_a_rejected_draft_does_not_lend_its_mask_to_the_token_that_replaces_it(harness):
    """Both tokens end a first terminal and begin `WORD`, so only the parser can tell what may follow the word."""
    (dog,), (the,) = harness.words.encode([" dog", " the"], False)
    grammar = 'start: " d" WORD "1" | " t" WORD "2"\nWORD: /[a-z]+/i'
    plain, tried = (harness.start(structured_outputs={"grammar": grammar}) for _ in range(2))
    assert tried.advance(dog) and harness.spell("1")[0] in harness.allowed(tried)[0]
    tried.rollback(1)
    assert plain.advance(the) and tried.advance(the)
    assert harness.allowed(tried) == harness.allowed(plain)


def test_a_bad_word_loses_its_last_token_once_the_rest_is_written(harness):
    x, y, z = harness.spell("xyz")
    (dog,) = harness.words.encode([" dog"], False)[0]
    matcher = harness.start(bad_words=["dog", "xyz"])
    for token, banned in [(y, {dog}), (x, {dog}), (y, {dog, z}), (y, {dog})]:
        assert matcher.advance(token)
        assert set(range(1024)) - set(harness.allowed(matcher)[0]) == banned | set(range(VOCABULARY, 1024))


def test_constraints_add_up_and_one_that_leaves_nothing_fails_alone(harness):
    a, b, c = harness.spell("abc")
    listed = harness.start(allowed_token_ids=[999, 31])
    both = harness.start(structured_outputs={"regex": "[ab]"}, allowed_token_ids=[b, c])
    assert harness.allowed(listed, both) == [[31, 999], [b]]
    stuck = harness.start(structured_outputs={"choice": ["c"]}, allowed_token_ids=[a])
    assert both.advance(b) and harness.allowed(both) == [[EOS]]
    failures = harness.matchers.fill([listed, stuck, both], np.zeros((3, 32), np.int32))
    assert list(failures) == [1] and "No token is left" in failures[1]


def test_a_grammar_that_exceeds_a_limit_later_fails_with_the_real_reason(harness):
    many = {"properties": {f"p{index}": {"const": 0} for index in range(1500)}}
    matcher = harness.start(structured_outputs={"json": {"type": "array", "prefixItems": [{"const": 1}, many]}})
    assert all(map(matcher.advance, harness.spell('[1,{"')))
    assert "max is 2000" in harness.matchers.fill([matcher], np.zeros((1, 32), np.int32))[0]


@pytest.mark.slow
def test_a_request_that_breaks_a_shared_lexer_fails_alone(harness, monkeypatch):
    monkeypatch.setattr(harness.matchers._compiler, "_max_copies", 1)
    long, short = (harness.start(structured_outputs={"regex": r"((\w+ ?){1,50},?){1,50}"}) for _ in range(2))
    masks = np.zeros((1, 32), np.int32)

    def write_until_failure():
        for _ in range(100):
            if failures := harness.matchers.fill([long], masks):
                return failures[0]
            assert long.advance(*harness.spell("a"))
        pytest.fail("The lexer's limit was not reached.")

    assert write_until_failure()().result() is long
    assert all(map(short.advance, harness.spell("ab ,")))
    assert harness.matchers.fill([short], masks)[0]().result() is short
    assert set(harness.spell("a ,")) & set(harness.allowed(short)[0]) == set(harness.spell("a"))
    assert "too many" in write_until_failure()


def test_a_spent_thinking_budget_allows_only_the_rest_of_a_character_and_of_the_closing_tag(harness):
    def forced_text(matcher):
        text = b""
        while len(allowed := harness.allowed(matcher)[0]) == 1:
            assert matcher.advance(*allowed)
            text += harness.words.token_bytes[allowed[0]]
        return text

    for prompt, written, forced in [
        ("the", "\n<think>abc", b"</think>"),
        ("the <think>\n", "a</", b"think>"),
        ("the <think>", "ab", b""),
        ("the", "so <think>abcd", b""),
    ]:
        matcher = harness.start(prompt, thinking_token_budget=3)
        assert all(map(matcher.advance, harness.spell(written)))
        matcher.rollback(sum(map(matcher.advance, harness.spell("<xy"))))
        assert forced_text(matcher) == forced

    matcher = harness.start("<think>", thinking_token_budget=1)
    first, second = harness.spell("ø")
    assert matcher.advance(first) and len(harness.allowed(matcher)[0]) == 64 and matcher.advance(second)
    assert forced_text(matcher) == b"</think>"


def test_a_grammar_is_compiled_once_for_requests_that_follow_each_other(harness, monkeypatch):
    compiled, compile_ = [], compiler.new_matcher
    monkeypatch.setattr(compiler, "new_matcher", lambda *given: compiled.append(1) or compile_(*given))
    for _ in range(5):
        assert harness.accepts("once", choice=["once"])
    assert len(compiled) == 1


@pytest.mark.parametrize(("pattern", "good", "bad"), [("", "{}", "{ }"), ("[ ]?", "{ }", "{  }")])
def test_white_space_may_be_optional_or_nothing(harness, pattern, good, bad):
    structure = {"json_object": True, "whitespace_pattern": pattern}
    assert harness.accepts(good, **structure) and not harness.accepts(bad, **structure)


def test_masks_that_overrun_a_step_are_computed_beside_it_and_are_the_same(harness, monkeypatch):
    lone = harness.start(structured_outputs={"regex": "late|x"})
    monkeypatch.setattr(harness.matchers._compiler, "_max_copies", 1)
    many = [harness.start(structured_outputs={"regex": "(ab)+late"}) for _ in range(3)]
    expected, masks = harness.allowed(*many, lone), np.zeros((4, 32), np.int32)
    assert not lone.is_slow

    monkeypatch.setattr(harness.matchers, "_max_fill_seconds", 0)
    monkeypatch.setattr(slow_masks, "SLOW_FOR_SECONDS", 1000)
    assert not harness.matchers.fill([lone], masks) and lone.is_slow
    restarts = harness.matchers.fill([*many, lone], masks)
    assert sorted(restarts) == [0, 1, 2] and many[0].is_slow
    assert [restart().result() for restart in restarts.values()] == many
    assert harness.allowed(*many, lone) == expected

    for matcher, text in zip(many, ("a", "ab", "b"), strict=True):
        harness.matchers.prepare(matcher, harness.spell(text)).result()
    assert f"forbid a sampled token among {harness.spell('b')}, after 0" in harness.matchers.fill(many, masks)[2]
    after_a, after_ab = harness.allowed(*many[:2])
    assert {*harness.spell("abl")} & {*after_a} == {*harness.spell("b")}
    assert {*harness.spell("abl")} & {*after_ab} == {*harness.spell("al")}
