"""The bodies of requests. Only types are checked here: `SamplingParams` and `Intake` judge the values."""

from typing import Any

from msgspec import Struct


class Body(Struct, kw_only=True):
    """A field that is null counts as left out, and an unknown field is ignored."""

    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Body, kw_only=True):
    """The fields that go to `SamplingParams` as they are."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int | None] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    detokenize: bool | None = None


SAMPLING_FIELDS = Sampling.__struct_fields__[len(Body.__struct_fields__) :]


class GenerationRequest(Sampling, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    priority: int = 0
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class CompletionRequest(GenerationRequest, kw_only=True):
    """`prompt` is a text, a list of token ids, or a list of either."""

    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest, kw_only=True):
    """Each message has a `role`, and a `content` that is a text or a list of text parts."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None


class TokenizeRequest(Body, kw_only=True):
    """Takes either `prompt` or `messages`."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int]


UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "tools": ("tool calls", ([],)),
    "tool_choice": ("tool calls", ("none", "auto")),
    "functions": ("tool calls", ([],)),
    "function_call": ("tool calls", ("none", "auto")),
    "response_format": ("structured output", ({"type": "text"}, {})),
    "structured_outputs": ("structured output", ({},)),
    "structural_tag": ("structured output", ()),
    "best_of": ("drawing more choices than it returns", (1,)),
    "use_beam_search": ("beam search", (False,)),
    "lora_request": ("LoRA adapters", ()),
    "lora_path": ("LoRA adapters", ()),
    "suffix": ("a suffix", ("",)),
    "allowed_token_ids": ("a list of allowed tokens", ()),
    "bad_words": ("banned words", ([],)),
    "logits_processors": ("logits processors", ([],)),
    "prompt_embeds": ("embeddings as a prompt", ()),
    "modalities": ("any output but text", (["text"],)),
    "audio": ("any output but text", ()),
    "chat_template": ("a template within a request (the server takes --chat-template)", ()),
}
"""Fields that would change the result, so that ignoring them would mislead: what each asks for, and its idle values."""
