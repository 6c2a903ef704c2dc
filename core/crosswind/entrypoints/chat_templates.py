"""Reads and checks `--chat-template`: a built-in name, a Jinja file, or Jinja text."""

from pathlib import Path

from jinja2 import TemplateSyntaxError

from crosswind.errors import InputError
from crosswind.log import logger
from crosswind.text.chat import render_chat
from crosswind.text.tokenizer import Tokenizer

BUILT_IN = {
    "chatml": r"""
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
""",
    "llama2": r"""
{%- set has_system = messages[0].role == 'system' -%}
{%- set system = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' if has_system else '' -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- if message.role != loop.cycle('user', 'assistant') -%}
        {{- raise_exception('After the system message, user and assistant must take turns.') -}}
    {%- elif message.role == 'user' -%}
        {{- bos_token ~ '[INST] ' ~ ((system if loop.first else '') + message.content) | trim ~ ' [/INST]' -}}
    {%- else -%}
        {{- ' ' ~ message.content | trim ~ ' ' ~ eos_token -}}
    {%- endif -%}
{%- endfor -%}
""",
}


def read_template(given: str) -> str:
    if given in BUILT_IN:
        return BUILT_IN[given]
    if "{{" in given or "{%" in given:
        return given
    try:
        template = Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        names = " or ".join(BUILT_IN)
        raise ValueError(f"--chat-template must be a Jinja file, or {names}: {error}") from None
    if not template.strip():
        raise ValueError(f"The chat template {given} is empty.")
    return template


def check_template(tokenizer: Tokenizer, template: str | None, content_format: str | None = None) -> None:
    """Reports at start-up a problem that every chat request would have. It also probes the template in advance."""
    if not (template or tokenizer.hf.chat_template):
        logger.warning("The model has no chat template, so chat requests will be refused. Pass --chat-template.")
        return
    try:
        messages = [{"role": "user", "content": "Hello"}]
        render_chat(tokenizer, messages, chat_template=template, chat_template_content_format=content_format)
    except InputError as error:
        if template and isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise ValueError(f"The chat template has a mistake in line {cause.lineno}: {cause.message}") from None
        logger.warning("The chat template failed on a test conversation of one user message. %s", error)
