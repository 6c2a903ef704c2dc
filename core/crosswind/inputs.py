"""The forms that a prompt may take."""

from typing import TypedDict


class _PromptOptions(TypedDict, total=False):
    cache_salt: str
    """Cached prefixes are shared only between prompts with the same salt."""


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
