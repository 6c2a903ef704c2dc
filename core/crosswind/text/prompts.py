"""Reads a prompt in any of its forms."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from crosswind.checks import text, whole_number
from crosswind.errors import InputError

KEYS = ("prompt", "prompt_token_ids", "cache_salt")


@dataclass(slots=True)
class Prompt:
    """`InputProcessor` takes one of these too, as it is: its maker has checked its strings with `text`."""

    text: str | None
    token_ids: Any = None
    """As they were given, or None until the text is encoded."""
    cache_salt: str | None = None
    add_special_tokens: bool = True

    @classmethod
    def read(cls, given: Any) -> "Prompt":
        if isinstance(given, str):
            return cls(text("prompt", given))
        if isinstance(given, Prompt):
            return given
        if not isinstance(given, Mapping):
            if not isinstance(given, list | tuple) and not getattr(given, "ndim", 0):
                raise InputError(f"A prompt must be a string, token ids or a dict, not {given!r:.80}.", "prompt")
            return cls(None, given)
        if "role" in given:
            raise InputError("This is a message, not a prompt. Pass conversations to chat.", "prompt")
        if unknown := [key for key, value in given.items() if key not in KEYS and value is not None]:
            raise InputError(f"A prompt has no key {unknown[0]!r}. It may have: {', '.join(KEYS)}.", "prompt")
        words, token_ids, salt = map(given.get, KEYS)
        if words is None and token_ids is None:
            raise InputError("A prompt that is a dict needs 'prompt' or 'prompt_token_ids'.", "prompt")
        return cls(
            None if words is None else text("prompt", words),
            token_ids,
            None if salt is None else text("cache_salt", salt),
        )


class TokenIdValidator:
    """The token ids that the model has an embedding for."""

    def __init__(self, size: int) -> None:
        self.size = size
        list_of_ids: Any = list[Annotated[int, msgspec.Meta(ge=0, lt=size)]]
        # msgspec reads a Struct's types once, and any other type anew at each call.
        self._holder: Any = msgspec.defstruct("Holder", [("token_ids", list_of_ids)], array_like=True)

    def check(self, token_ids: Any, name: str) -> list[int]:
        """A new list of plain ints. msgspec checks and copies in one pass of C; only odd input is read in Python."""
        if hasattr(token_ids, "tolist"):
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, (list, tuple, range)):
            raise InputError(f"{name} must be a list of token ids, not {token_ids!r:.80}.", name)
        try:
            return msgspec.convert((token_ids,), self._holder).token_ids
        except ValueError:
            return [self._check_one(token_id, name) for token_id in token_ids]

    def _check_one(self, token_id: Any, name: str) -> int:
        try:
            return whole_number(name, token_id, 0, self.size - 1)
        except InputError:
            message = f"{name} holds {token_id!r:.80}, but the model's token ids run from 0 to {self.size - 1}."
            raise InputError(message, name) from None
