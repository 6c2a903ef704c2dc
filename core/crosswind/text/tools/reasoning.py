"""Separates a model's reasoning, between tags such as `<think>` and `</think>`, from its answer."""

from collections.abc import Collection
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from crosswind.backend.reasoning_parser import ReasoningParser
from crosswind.text.tools.incremental import IncrementalParser, Parsing, overlap

THINK = ReasoningParser("qwen3", "<think>", "</think>")
OTHER_NAMES_OF_THINK = """
    deepseek_r1 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41 glm45 glm47 kimi_k2 ling3 mimo minimax_m2 nemotron_v3
    olmo3 poolside_v1 qwen4 step3p5
    """.split()  # noqa: SIM905
REASONING_PARSERS = [
    THINK,
    *(replace(THINK, name=name) for name in OTHER_NAMES_OF_THINK),
    ReasoningParser("gemma4", "<|channel>thought", "<channel|>"),
    ReasoningParser("mistral", "[THINK]", "[/THINK]"),
    ReasoningParser(
        "openai_gptoss",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_openings=tuple(
            f"<|channel|>{channel}{content_type}<|message|>"
            for channel in ("final", "commentary")
            for content_type in ("", " <|constrain|>json", " <|constrain|>JSON", " json")
        ),
    ),
]


class ReasoningState(Enum):
    """Whether the prompt has opened or closed the reasoning."""

    POSSIBLE = auto()
    OPEN = auto()
    CLOSED = auto()


class Reasoning(NamedTuple):
    """How a reply may reason. By default it does not, and all of it is the answer."""

    state: ReasoningState = ReasoningState.CLOSED
    tags: ReasoningParser = THINK


NO_REASONING = Reasoning()


class ReplyPart(Enum):
    TAG = auto()
    """A tag of the reasoning, with the white space after it."""
    REASONING = auto()
    POSSIBLE_CALL = auto()
    """Reasoning from the first marker of a tool call on. It is a call only if the reasoning is never closed."""
    ANSWER_TAG = auto()
    """A tag around a message to the user, or any tag that the end of the reply cuts off."""
    ANSWER = auto()


class ReasoningSplitter(IncrementalParser[tuple[ReplyPart, str]]):
    """Labels every part of a reply, and drops nothing. Reasoning comes first, unless the reply has several messages."""

    def __init__(self, reasoning: Reasoning, call_markers: Collection[str] = ()) -> None:
        super().__init__()
        self._state, self._tags = reasoning
        self._call_markers = call_markers

    def parse(self) -> Parsing[None]:
        tags, may_open = self._tags, self._state is not ReasoningState.CLOSED
        if (may_open and (yield from self.accept(tags.opening))) or self._state is ReasoningState.OPEN:
            yield from self._reasoning()
        message_tags = (tags.opening, tags.closing, *tags.answer_openings) if tags.answer_openings else ()
        while tag := (yield from self._label_until(ReplyPart.ANSWER, *message_tags)):
            self.position = len(tag)
            if tag == tags.opening:
                yield from self._reasoning()
            else:
                self.events.append((ReplyPart.ANSWER_TAG, self.consume()))

    def _reasoning(self) -> Parsing[None]:
        closing = self._tags.closing
        yield from self._end_tag()
        marker = yield from self._label_until(ReplyPart.REASONING, closing, *self._call_markers)
        if marker and marker != closing:
            marker = yield from self._label_until(ReplyPart.POSSIBLE_CALL, closing)
        if marker:
            self.position = len(closing)
            yield from self._end_tag()

    def _label_until(self, part: ReplyPart, *markers: str) -> Parsing[str]:
        def label(text: str) -> None:
            cut = len(text) - self._unfinished_tag(text, markers)
            self.events.append((part, text[:cut]))
            if cut < len(text):
                self.events.append((ReplyPart.ANSWER_TAG, text[cut:]))

        return self.pass_until(label, *markers)

    def _unfinished_tag(self, text: str, tags: Collection[str]) -> int:
        """The length of a tag of several tokens in which the reply ends, if at least its first token is whole."""
        if self.buffer or not self._ended:
            return 0
        size = max((overlap(text, tag) for tag in tags), default=0)
        return size if ">" in text[len(text) - size :] else 0

    def _end_tag(self) -> Parsing[None]:
        yield from self.skip_space()
        self.events.append((ReplyPart.TAG, self.consume()))
