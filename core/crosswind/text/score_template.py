"""Writes a query and a document into one prompt, with a Jinja template of the kind that vLLM takes for scoring."""

from collections.abc import Mapping
from typing import Any

from crosswind.checks import text, wrong
from crosswind.errors import InputError
from crosswind.text.chat import check_variables
from crosswind.text.tokenizer import Tokenizer

QUERY, DOCUMENT, INSTRUCTION = "7310001", "7310002", "7310003"  # digits survive any escaping


class ScoreTemplate:
    """The template gets messages with the roles `query` and `document`.

    An instruction is both the variable `instruction`, which vLLM's templates read, and a system message, which
    sentence-transformers' templates read.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, variables: Mapping[str, Any]) -> None:
        """`source` is None for the tokenizer's own. Raises `InputError` if the template would leave a text out."""
        if source is not None and "{" not in text("chat_template", source):
            raise wrong("chat_template", "Jinja text (if you have a file, read it first)", source)
        check_variables(variables)
        self._tokenizer, self._source, self._variables = tokenizer, source, variables
        has_instruction = bool(variables.get("instruction"))
        probe = self._render(
            QUERY, DOCUMENT, {**variables, "instruction": INSTRUCTION} if has_instruction else variables
        )
        if QUERY not in probe or DOCUMENT not in probe:
            raise InputError(
                "The chat template does not show messages with the roles 'query' and 'document', so it cannot score. "
                "Give one that does, as chat_template (--chat-template).",
                "chat_template",
            )
        if has_instruction and INSTRUCTION not in probe:
            raise InputError("The chat template has no place for an instruction. Leave instruction out.", "instruction")

    def render(self, query: str, document: str) -> str:
        return self._render(query, document, self._variables)

    def _render(self, query: str, document: str, variables: Mapping[str, Any]) -> str:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        if instruction := variables.get("instruction"):
            messages.insert(0, {"role": "system", "content": instruction})
        apply = self._tokenizer.hf.apply_chat_template
        try:
            rendered = apply(messages, chat_template=self._source, tokenize=False, **variables)
        except Exception as error:  # a template may raise anything
            message = f"The chat template refused a query and a document: {error!s:.2000}"
            raise InputError(message, "chat_template") from error
        return text("chat_template_kwargs", rendered)
