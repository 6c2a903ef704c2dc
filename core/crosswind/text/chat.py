"""Renders a conversation in OpenAI's format with the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from crosswind.checks import text, wrong
from crosswind.errors import InputError
from crosswind.text.prompts import Prompt
from crosswind.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

RESERVED_ARGUMENTS = frozenset(
    """
    conversation messages chat_template tokenize padding truncation max_length return_tensors return_dict
    return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens
    """.split()  # noqa: SIM905
)
"""Arguments of transformers' `apply_chat_template` that are not variables of the template."""


def render_chat(
    tokenizer: Tokenizer | None,
    messages: Sequence[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> Prompt:
    """The template writes every special token itself, so the tokenizer must add none."""
    if tokenizer is None:
        raise InputError("Chat needs a tokenizer, but skip_tokenizer_init is set.", "messages")
    if not (chat_template or tokenizer.hf.chat_template):
        raise InputError("The model has no chat template. Give one as chat_template (--chat-template).", "messages")
    named = tokenizer.hf.chat_template if isinstance(tokenizer.hf.chat_template, dict) else ()
    if chat_template and "{" not in str(chat_template) and chat_template not in named:  # it would be the whole prompt
        raise wrong("chat_template", "Jinja text (if you have a file, read it first)", chat_template)
    if unknown:
        raise InputError(f"There is no argument {min(unknown)!r}. A template's variables go in chat_template_kwargs.")
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message.", "messages")
    if add_generation_prompt and continue_final_message:
        raise InputError("continue_final_message needs add_generation_prompt to be false.", "continue_final_message")
    variables = dict(chat_template_kwargs or {})
    if taken := sorted(RESERVED_ARGUMENTS.intersection(variables)):
        raise InputError(f"chat_template_kwargs must not set {taken[0]!r}.", "chat_template_kwargs")

    conversation = [_normalise_message(message, index) for index, message in enumerate(messages)]
    if "developer" not in str(named or "") + str(chat_template or tokenizer.hf.chat_template):
        for message in conversation:  # many templates, such as Qwen's, leave out a role that they do not know
            if message["role"] == "developer":
                message["role"] = "system"
    options = {
        "tools": tools or None,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
    }
    apply = partial(tokenizer.hf.apply_chat_template, conversation, chat_template=chat_template, **options | variables)
    try:  # transformers runs the template in Jinja's sandbox
        prompt = Prompt(text("the conversation", apply(tokenize=False)), add_special_tokens=False)
        if getattr(tokenizer.hf, "sanitize_control_tokens", False):
            # This model reads a control token within a message as plain text, which the text alone cannot show.
            prompt.token_ids = apply(tokenize=True, return_dict=False)
        return prompt
    except Exception as error:  # a template may raise anything, and often does so to refuse a conversation
        raise InputError(f"The chat template refused these messages: {error}", "messages") from error


def content_text(message: Message, index: int) -> str:
    """The content as one string. `index` is the message's position, for the error."""
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_part_text(part, index) for part in content)
    elif not isinstance(content, str | None):
        raise InputError(f"The content of message {index} must be a string or a list of text parts.", "messages")
    return content or ""


def _normalise_message(message: Any, index: int) -> dict[str, Any]:
    """Templates of text models expect content to be one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"Message {index} must be a dict with a 'role' and a 'content'.", "messages")
    content = content_text(message, index)
    # Templates ask whether a key such as tool_calls is there, not whether it is null.
    plain = {key: value for key, value in message.items() if value is not None} | {"content": content}
    if (calls := plain.get("tool_calls")) == []:
        del plain["tool_calls"]
    elif isinstance(calls, list):
        plain["tool_calls"] = [_parse_arguments(call) for call in calls]
    return plain


def _parse_arguments(call: Any) -> Any:
    """OpenAI's arguments are a string of JSON, and templates expect the object. Anything else is left to them."""
    try:
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (TypeError, KeyError, ValueError, RecursionError):
        return call


def _part_text(part: Any, index: int) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise InputError(f"Message {index} has a part of type {kind!r}, but this model reads only text.", "messages")
    value = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(value, str):
        raise InputError(f"Message {index} has a part of type {kind!r} that holds no string.", "messages")
    return value
