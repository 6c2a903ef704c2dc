"""What a plugin gives in order to find tool calls in a model's text."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol


class CallStart(NamedTuple):
    """A call of the tool with this name begins."""

    name: str


class Arguments(NamedTuple):
    """The next piece of the JSON object that holds the latest call's arguments."""

    text: str


Piece = str | CallStart | Arguments
"""A plain string is content, for the user to read."""


class CallReader(Protocol):
    def read(self, text: str, last: bool) -> Iterable[Piece]:
        """Take the next text of one reply, and give what is now certain; after the `last` text, all that is left.

        However the reply is split, the pieces must add up to the same content and the same calls.
        """


class ToolParser(ABC):
    """One way in which models write tool calls."""

    name: str
    """What users pass as `--tool-call-parser`."""
    markers: tuple[str, ...] = ()
    """Tokens that it has to see, even if the tokenizer counts them as special."""

    def suits(self, chat_template: str) -> bool:
        """Whether a model with this template writes calls this way. Asked when the user names no parser."""
        return False

    @abstractmethod
    def reader(self, tool_names: Collection[str]) -> CallReader:
        """A reader for one reply, to a request that offers these tools."""

    def reader_with_schemas(self, schemas: Mapping[str, Mapping[str, Any]]) -> CallReader:
        """Override this if the reader needs each tool's JSON schema. They are as the client sent them, unchecked."""
        return self.reader(list(schemas))
