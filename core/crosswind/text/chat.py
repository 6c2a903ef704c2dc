"""Renders a conversation in OpenAI's format with the model's chat template."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from crosswind.checks import is_among, text, wrong
from crosswind.errors import InputError
from crosswind.text.chat_template import ChatTemplate
from crosswind.text.conversation import Conversation, Message, read_messages
from crosswind.text.long_text import LONG_TEXT_LENGTH
from crosswind.text.media.images import ImageReader
from crosswind.text.media.parts import ImageInput, place_images
from crosswind.text.prompts import Prompt
from crosswind.text.tokenizer import Tokenizer

RESERVED_ARGUMENTS = frozenset(
    """
    conversation messages chat_template tokenize padding truncation max_length return_tensors return_dict
    return_assistant_tokens_mask tokenizer_kwargs sanitize_control_tokens
    """.split()  # noqa: SIM905
)
"""Arguments of transformers' `apply_chat_template` that are not variables of the template."""
MAX_SANITIZED_LENGTH = 1 << 20  # transformers tokenises such a prompt in one call, which takes 300 bytes per character

_templates: WeakKeyDictionary[Tokenizer, dict[tuple[str, str], ChatTemplate]] = WeakKeyDictionary()


def render_chat(
    tokenizer: Tokenizer | None,
    messages: Sequence[Message],
    image_reader: ImageReader | None = None,
    /,
    *,
    chat_template: str | None = None,
    chat_template_content_format: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    **unknown: Any,
) -> Prompt:
    """The template writes every special token itself, so the tokenizer must add none. No image is read yet."""
    if tokenizer is None:
        raise InputError("Chat needs a tokenizer, but skip_tokenizer_init is set.", "messages")
    if not (chat_template or tokenizer.hf.chat_template):
        raise InputError("The model has no chat template. Give one as chat_template (--chat-template).", "messages")
    named = tokenizer.hf.chat_template if isinstance(tokenizer.hf.chat_template, dict) else ()
    if chat_template and "{" not in str(chat_template) and chat_template not in named:  # it would be the whole prompt
        raise wrong("chat_template", "Jinja text (if you have a file, read it first)", chat_template)
    content_format = check_content_format(chat_template_content_format)
    if unknown:
        raise InputError(f"There is no argument {min(unknown)!r}. A template's variables go in chat_template_kwargs.")
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message.", "messages")
    if add_generation_prompt and continue_final_message:
        raise InputError("continue_final_message needs add_generation_prompt to be false.", "continue_final_message")
    check_variables(variables := dict(chat_template_kwargs or {}))

    options = {
        "tools": tools or None,
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
    } | variables
    with _template_errors():
        source = tokenizer.hf.get_chat_template(chat_template, options["tools"])
        template = load_template(tokenizer, source, content_format)
        images: list[ImageInput] = []
        conversation = template.adapt(read_messages(messages, images), options)
        if images:
            if image_reader is None:
                raise InputError("Images are taken only in a conversation that the model replies to.", "messages")
            render, placeholder = partial(template.render, options=options), image_reader.placeholder_for(len(images))
            conversation, images = place_images(render, conversation, images, placeholder)
        rendered = text("messages", template.render(conversation, options))
        token_ids = _sanitized_ids(tokenizer, template, conversation, options, len(rendered))
    return Prompt(
        rendered, token_ids, add_special_tokens=False, images=images or None, mm_processor_kwargs=mm_processor_kwargs
    )


def check_variables(variables: Mapping[str, Any]) -> None:
    if taken := sorted(RESERVED_ARGUMENTS.intersection(variables)):
        raise InputError(f"chat_template_kwargs must not set {taken[0]!r}.", "chat_template_kwargs")


def check_content_format(value: Any) -> str:
    if not is_among(value, (None, "auto", "string", "openai")):
        raise wrong("chat_template_content_format", '"auto", "string" or "openai"', value)
    return value or "auto"


def load_template(tokenizer: Tokenizer, source: str, content_format: str | None) -> ChatTemplate:
    known, content_format = _templates.setdefault(tokenizer, {}), content_format or "auto"
    if (source, content_format) not in known:
        known[source, content_format] = ChatTemplate(tokenizer.hf, source, content_format)
    return known[source, content_format]


def _sanitized_ids(
    tokenizer: Tokenizer, template: ChatTemplate, conversation: Conversation, options: dict[str, Any], length: int
) -> list[int] | None:
    """Some models read a control token within a message as plain text, which the prompt's text alone cannot show.

    Returns None if tokenising that text gives the right ids.
    """
    inputs = [conversation, options]
    if escape := getattr(tokenizer.hf, "escape_control_tokens", None):
        escaped = escape(inputs)
        return None if escaped == inputs else tokenizer.encode([template.render(*escaped)], False)[0]
    if not getattr(tokenizer.hf, "sanitize_control_tokens", False):
        return None
    if length > LONG_TEXT_LENGTH:
        given = str(inputs).encode()
        if not any(token in given for token in tokenizer.added_tokens.values()):
            return None
    if length > MAX_SANITIZED_LENGTH:
        message = f"The prompt is too long: with a control token in a message, it may have {MAX_SANITIZED_LENGTH:,} "
        raise InputError(message + "characters. Remove the token, or shorten the messages.", "messages")
    return template.render(conversation, options, tokenize=True)


@contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a template may raise anything, and often does so to refuse a conversation
        raise InputError(f"The chat template refused this conversation: {error!s:.2000}", "messages") from error
