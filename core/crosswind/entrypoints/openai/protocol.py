"""The bodies of requests. Only types are checked here: `SamplingParams` and `InputProcessor` check the values."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from crosswind.entrypoints.openai.unsupported import UNSUPPORTED, Unsupported

MAX_JSON_VALUES = 2_100_000  # enough for 4,096 prompts of 512 token ids
MAX_CHAT_VALUES = 400_000  # far fewer, since transformers copies each value several times, and templates print them


class RequestBody(Struct, kw_only=True):
    """A field that is null counts as left out, and an unknown field is ignored."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED
    max_json_values: ClassVar[int] = MAX_JSON_VALUES

    model: str | None = None
    lora_name: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp's clients put it


class FunctionName(Struct):
    name: str


class AllowedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[AllowedTool]
    mode: Literal["auto", "required"] = "auto"


class NamedTool(Struct):
    """A `tool_choice` that names one tool, or several. It needs the field that its `type` names."""

    function: FunctionName | None = None
    type: Literal["function", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None


class ModelRequest(RequestBody, kw_only=True):
    priority: int = 0
    cache_salt: str | None = None
    request_id: str | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True


class CommonSamplingFields(ModelRequest, kw_only=True):
    """The sampling fields that Responses and Messages have too."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    truncate_prompt_tokens: int | None = None
    thinking_token_budget: int | None = None


class SamplingFields(CommonSamplingFields, kw_only=True):
    """The fields that are passed to `SamplingParams` unchanged."""

    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int | None] | None = None
    include_stop_str_in_output: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    detokenize: bool | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    early_terminating: Literal["high", "low"] | None = None


SAMPLING_FIELDS = SamplingFields.__struct_fields__[len(ModelRequest.__struct_fields__) :]


class GenerationRequest(SamplingFields, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None  # ignored, since there is only one backend


GUIDED_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class CompletionRequest(GenerationRequest, kw_only=True):
    """Continue one prompt or several. `prompt` is a text, a list of token ids, or a list of either."""

    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    """Reply to a conversation. Each message has a `role`, and a `content` that is a text or a list of parts."""

    max_json_values: ClassVar[int] = MAX_CHAT_VALUES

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
    mm_processor_kwargs: dict[str, Any] | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True


class TranslatedChat(ChatRequest):
    """A chat that came by another protocol. Its reasoning is always separated, and max_tokens is reduced to fit."""


class EmbeddingRequest(ModelRequest, kw_only=True):
    """Embed one input or several. `input` is a text, a list of token ids, or a list of either."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED | {"messages": ("a conversation as input (send its text)", ())}

    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


class TokenizeRequest(RequestBody, kw_only=True):
    """The token ids of either `prompt` or `messages`."""

    max_json_values: ClassVar[int] = MAX_CHAT_VALUES

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, kw_only=True):
    """The text of token ids, with special tokens kept."""

    tokens: list[int]


class LoadAdapterRequest(RequestBody, kw_only=True):
    """Check an adapter, and serve it under a name. `lora_path` is a folder on the server, or a name on the hub."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterRequest(RequestBody, kw_only=True):
    """Stop serving an adapter."""

    lora_name: str
