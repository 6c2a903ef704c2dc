"""What a request asks of the model: jobs for the engine, or only the tokenizer's work. Any thread may call it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from crosswind.engine.messages import EngineInfo
from crosswind.entrypoints.openai.limits import check_generation, check_limit
from crosswind.entrypoints.openai.output_format import requested_formats, structured_outputs_for
from crosswind.entrypoints.openai.protocol import (
    SAMPLING_FIELDS,
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    TokenizeRequest,
)
from crosswind.entrypoints.openai.served_models import ServedModels
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.tool_use import ToolUse, has_strict_tool
from crosswind.errors import InputError
from crosswind.lora.request import LoRARequest
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams
from crosswind.text.chat import render_chat
from crosswind.text.input_processor import InputProcessor, PreparedPrompt
from crosswind.text.prompts import Prompt, TokenIdValidator
from crosswind.text.tokenizer import Tokenizer
from crosswind.text.tools.grammars import strict_grammar
from crosswind.text.tools.reasoning import END_THINK, THINK, ReasoningState

DEFAULT_COMPLETION_TOKENS = 16


class Model(Protocol):
    """A running model, whether its engine is a process or a thread."""

    info: EngineInfo
    tokenizer: Tokenizer | None
    input_processor: InputProcessor


class Preprocessor:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.models = ServedModels(settings, model.input_processor.adapters)
        self._model = model
        self._settings = settings
        self._context = model.info.max_model_len
        tokenizer = model.tokenizer
        self._vocabulary = TokenIdValidator(max(model.info.vocab_size, len(tokenizer.hf) if tokenizer else 0))
        added = {token: text.decode() for token, text in tokenizer.added_tokens.items()} if tokenizer else {}
        self._special_tokens = {text for token, text in added.items() if tokenizer and token in tokenizer.special_ids}
        special_ids = tokenizer.special_ids.difference(model.input_processor.eos_ids) if tokenizer else ()
        self._special_ids = [token for token in special_ids if token < model.info.vocab_size]
        self._has_think_token = THINK in added.values()

    def may_be_slow(self, body: Body) -> bool:
        """Whether reading it, however small it is, may mean reading an adapter's files or compiling a grammar."""
        if body.lora_name or body.model in self.models.adapters:
            return True
        if isinstance(body, ChatRequest) and (body.tool_choice not in ("auto", "none") or has_strict_tool(body)):
            return True
        return isinstance(body, GenerationRequest) and bool(
            body.use_beam_search or body.bad_words or requested_formats(body)
        )

    def completion(self, body: CompletionRequest) -> list[PreparedPrompt]:
        adapter = self._check_generates(body)
        prompts, formats = self._prompts(body.prompt, "prompt"), requested_formats(body)
        fields = {"logprobs": body.logprobs, "structured_outputs": structured_outputs_for(body, formats)}
        if body.echo and body.prompt_logprobs is None:
            fields["prompt_logprobs"] = body.logprobs
        if body.echo and body.max_tokens == 0:
            fields["max_tokens"] = 1  # the engine always draws a token, and the answer leaves it out
        with _named({"structured_outputs": next(iter(formats), "structured_outputs")}):
            prepared_prompts = self._generation(body, prompts, adapter, fields, DEFAULT_COMPLETION_TOKENS)
        params = prepared_prompts[0].params
        if body.echo or body.return_token_ids or params.prompt_logprobs is not None:
            # Every choice repeats its prompt, so a small request could ask for gigabytes that cost the engine nothing.
            entries = sum(len(prepared.prompt_token_ids) for prepared in prepared_prompts) * (
                1 + (params.prompt_logprobs or 0)
            )
            limit, what = self._settings.max_body_bytes // 4, "repeated prompt tokens and logprobs"
            check_limit("n", what, entries * (params.n - 1), limit, "a quarter of --max-body-bytes")
        return prepared_prompts

    def chat(self, body: ChatRequest) -> list[PreparedPrompt]:
        adapter = self._check_generates(body)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tool_use, formats = ToolUse(body, self._settings), requested_formats(body)
        if schema := tool_use.forced_schema():  # response_format is for content, of which there is then none
            formats.pop("response_format", None)
            formats = {"tools": {"json": schema}} | formats
        variables = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(body, name))}
        prompt = self._render(body, variables)
        reasoning = self._reasoning_markers(tool_use.reasoning_state(prompt.text), prompt) if formats else None
        if tool_use.strict and not formats:
            formats = {"tools": {"grammar": strict_grammar(tool_use.strict, self._special_ids)}}
        fields = {
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "max_tokens": body.max_completion_tokens,
            "structured_outputs": structured_outputs_for(body, formats, reasoning=reasoning),
            "skip_special_tokens": None if self._special_tokens.isdisjoint(tool_use.markers) else False,
        }
        names = {"prompt": "messages", "logprobs": "top_logprobs"} | {
            "structured_outputs": next(iter(formats), "structured_outputs")
        }
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        with _named(names):
            return self._generation(body, [prompt], adapter, fields, None)

    def embedding(self, body: EmbeddingRequest) -> list[PreparedPrompt]:
        adapter = self.models.adapter_for(body)
        if self._model.info.pooling is None:
            message = "This model is served to generate, and gives no embeddings. Serve it with --runner pooling."
            raise InputError(message, "model")
        params = PoolingParams(dimensions=body.dimensions, truncate_prompt_tokens=body.truncate_prompt_tokens)
        with _named({"prompt": "input"}):
            return self._prepare_prompts(body, self._prompts(body.input, "input"), params, adapter)

    def tokenize(self, body: TokenizeRequest) -> dict[str, Any]:
        tokenizer = self._tokenizer(body)
        if (body.prompt is None) == (body.messages is None):
            raise InputError("Give either prompt or messages.", "prompt")
        prompt = Prompt(body.prompt) if body.messages is None else self._render(body, {})
        special = prompt.add_special_tokens if body.add_special_tokens is None else body.add_special_tokens
        tokens = prompt.token_ids or tokenizer.encode([prompt.text or ""], special)[0]
        names = tokenizer.hf.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._context, "tokens": tokens, "token_strs": names}

    def detokenize(self, body: DetokenizeRequest) -> dict[str, Any]:
        return {"prompt": self._tokenizer(body).decode(self._vocabulary.check(body.tokens, "tokens"))}

    def _tokenizer(self, body: Body) -> Tokenizer:
        self.models.adapter_for(body)  # every adapter has the base model's tokenizer, but an unknown name is a 404
        if self._model.tokenizer is None:
            raise InputError("There is no tokenizer, because the server runs with --skip-tokenizer-init.")
        return self._model.tokenizer

    def _reasoning_markers(self, state: ReasoningState, prompt: Prompt) -> tuple[str, str] | None:
        """Between these the model may write freely before its form holds."""
        if state is ReasoningState.OPEN and not (prompt.text or "").rstrip().endswith(THINK):
            message = f"Structured output cannot go on from the middle of reasoning. Close it with {END_THINK}."
            raise InputError(message, "continue_final_message")
        # A model that has no token for the tag does not think unasked, and a "<" drawn by chance would force it to.
        if state is ReasoningState.CLOSED or (state is ReasoningState.POSSIBLE and not self._has_think_token):
            return None
        return THINK, END_THINK

    def _check_generates(self, body: GenerationRequest) -> LoRARequest | None:
        """Returns the adapter to generate with."""
        adapter = self.models.adapter_for(body)
        if self._model.info.pooling:
            raise InputError("This model is served to embed, and generates no text. Use /v1/embeddings.", "model")
        if body.stream_options and not body.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        return adapter

    def _prompts(self, given: Any, param: str) -> list[Prompt]:
        kinds = set() if isinstance(given, str) else set(map(type, given))
        if int in kinds and len(kinds) > 1:
            raise InputError(f"{param} must be a text, a list of token ids, or a list of either.", param)
        listed = given if kinds - {int} else [given]
        check_limit(param, "prompts", len(listed), self._settings.max_prompts, "--max-prompts")
        return [Prompt(each) if isinstance(each, str) else Prompt(None, each) for each in listed]

    def _render(self, body: ChatRequest | TokenizeRequest, variables: dict[str, Any]) -> Prompt:
        opens_turn = body.add_generation_prompt
        return render_chat(
            self._model.tokenizer,
            [_with_reasoning_content(message) for message in body.messages or ()],
            chat_template=self._settings.chat_template,
            add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=body.continue_final_message,
            tools=body.tools,
            chat_template_kwargs={**(self._settings.default_chat_template_kwargs or {}), **variables}
            | (body.chat_template_kwargs or {}),
        )

    def _generation(
        self,
        body: CompletionRequest | ChatRequest,
        prompts: list[Prompt],
        adapter: LoRARequest | None,
        fields: dict[str, Any],
        length: int | None,
    ) -> list[PreparedPrompt]:
        """`fields` replace the body's own where they are not None. `length` is the route's default `max_tokens`."""
        check_generation(body, len(prompts), self._settings)
        given = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        given |= {name: value for name, value in fields.items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": length, **self._model.input_processor.model_defaults}
        if body.use_beam_search:  # the model's defaults are meant for drawing
            defaults = {"max_tokens": defaults["max_tokens"]}
        params = SamplingParams(**defaults | given)
        asked = given.get("max_tokens", 0)  # a default is cut to fit, but what was asked for must fit
        if params.truncate_prompt_tokens == -1 and asked:
            params.truncate_prompt_tokens = max(self._context - asked, 1)
        return self._prepare_prompts(body, prompts, params, adapter, asked)

    def _prepare_prompts(
        self,
        body: CompletionRequest | ChatRequest | EmbeddingRequest,
        prompts: list[Prompt],
        params: SamplingParams | PoolingParams,
        adapter: LoRARequest | None,
        asked: int = 0,
    ) -> list[PreparedPrompt]:
        """`asked` tokens must fit after each prompt."""
        for prompt in prompts:
            prompt.cache_salt, prompt.add_special_tokens = body.cache_salt, body.add_special_tokens
        prepared_prompts, size = [], len(prompts)
        read = self._model.input_processor.read(prompts, [params] * size, [body.priority] * size, [adapter] * size)
        for index, prepared in enumerate(read):
            if (
                isinstance(prepared, PreparedPrompt)
                and (count := len(prepared.prompt_token_ids)) + asked > self._context
            ):
                prepared = InputError(
                    f"max_tokens is {asked} and the prompt has {count} tokens, but the model's maximum context length "
                    f"is {self._context} tokens. Ask for at most {self._context - count}, or shorten the prompt.",
                    "max_tokens",
                )
            if isinstance(prepared, InputError):
                raise InputError(f"Prompt {index}: {prepared}" if size > 1 else str(prepared), prepared.param)
            prepared_prompts.append(prepared)
        return prepared_prompts


@contextmanager
def _named(names: Mapping[str, str]) -> Iterator[None]:
    """Errors speak of a field under the name that the client used."""
    try:
        yield
    except InputError as error:
        ours = error.param or ""
        if ours not in names:
            raise
        message = str(error) if ours == "prompt" else str(error).replace(ours, names[ours], 1)
        raise InputError(message, names[ours]) from None


def _with_reasoning_content(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send back the `reasoning` that they were given, and templates know it by its older name."""
    return message | {"reasoning_content": message.get("reasoning_content") or message.get("reasoning")}
