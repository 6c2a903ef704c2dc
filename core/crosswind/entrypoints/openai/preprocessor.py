"""Checks a request, and turns it into prompts for the engine. It also serves /tokenize and /detokenize."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, Protocol

from crosswind.checks import items
from crosswind.engine.messages import EngineInfo
from crosswind.entrypoints.openai import protocol
from crosswind.entrypoints.openai.json_parts import LazyText
from crosswind.entrypoints.openai.output_format import requested_formats, structured_outputs_for
from crosswind.entrypoints.openai.protocol import ChatRequest, CompletionRequest, GenerationRequest, ModelRequest
from crosswind.entrypoints.openai.served_models import ServedModels
from crosswind.entrypoints.openai.settings import Settings
from crosswind.entrypoints.openai.tool_use import TagTokens, ToolUse, check_tool_count, has_strict_tool
from crosswind.errors import InputError
from crosswind.pooling_params import PoolingParams
from crosswind.sampling_params import SamplingParams
from crosswind.text.chat import render_chat
from crosswind.text.input_processor import InputProcessor, PreparedPrompt
from crosswind.text.prompts import Prompt, TokenIdValidator, context_exceeded
from crosswind.text.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16
MAX_SALT_LENGTH = 64
Params = SamplingParams | PoolingParams


class LoadedModel(Protocol):
    """A running model, whether its engine is a process or a thread."""

    info: EngineInfo
    tokenizer: Tokenizer | None
    input_processor: InputProcessor


class Preprocessor:
    """Thread-safe."""

    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self.models = ServedModels(settings, model.input_processor)
        self.settings = settings
        self.tokenizer = tokenizer = model.tokenizer
        self.info = model.info
        self._input_processor = model.input_processor
        self._max_model_len = model.info.max_model_len
        self._token_ids = TokenIdValidator(max(model.info.vocab_size, len(tokenizer.hf) if tokenizer else 0))
        self._tags = TagTokens(tokenizer, model.info.vocab_size, model.input_processor.eos_ids)

    def needs_adapter(self, body: protocol.RequestBody) -> bool:
        """Whether even a small body may take long, because an adapter's files may have to be read."""
        return bool(body.lora_name or body.model in self.models.adapters or body.model in self.models.prompt_adapters)

    def needs_grammar(self, body: protocol.RequestBody) -> bool:
        """Whether even a small body may take long, because it needs a compiled grammar or the table of all tokens."""
        if isinstance(body, ChatRequest) and (body.tool_choice not in ("auto", "none") or has_strict_tool(body)):
            return True
        if not isinstance(body, GenerationRequest):
            return False
        has_budget = body.thinking_token_budget is not None
        return bool(body.use_beam_search or body.bad_words or has_budget or requested_formats(body))

    def completion(self, body: CompletionRequest) -> list[PreparedPrompt]:
        self._check_generation(body)
        prompts, formats = self.split_prompts(body.prompt, "prompt"), requested_formats(body)
        fields = {"logprobs": body.logprobs, "structured_outputs": structured_outputs_for(body, formats)}
        if body.echo and body.prompt_logprobs is None:
            fields["prompt_logprobs"] = body.logprobs
        if body.echo and body.max_tokens == 0:
            fields["max_tokens"] = 1  # the engine always samples a token, and the response leaves it out
        with renaming_fields({"structured_outputs": next(iter(formats), "structured_outputs")}):
            prepared_prompts = self._prepare_generation(body, prompts, fields)
        params = prepared_prompts[0].params
        if body.echo or body.return_token_ids or params.prompt_logprobs is not None:
            # Every choice repeats its prompt, so a small request could ask for gigabytes that cost the engine nothing.
            tokens = sum(len(prepared.prompt_token_ids) for prepared in prepared_prompts)
            repeated = tokens * (1 + (params.prompt_logprobs or 0)) * (params.n - 1)
            self.check_limit("n", "bytes of repeated prompt tokens and logprobs", 4 * repeated, "max_body_bytes")
        return prepared_prompts

    def chat(self, body: ChatRequest) -> list[PreparedPrompt]:
        self._check_generation(body)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        tool_use = ToolUse(body, self.settings)
        with renaming_fields({"prompt": "messages"}):
            prompt = self._render(body)
        prompt.reasoning = tool_use.reasoning(prompt.text)
        formats = tool_use.output_formats(prompt.text, self._tags)
        fields = {
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "max_tokens": body.max_completion_tokens,
            "structured_outputs": structured_outputs_for(body, formats),
            "skip_special_tokens": False if self._tags.has_special_token(tool_use.markers) else None,
        }
        names = {"prompt": "messages", "logprobs": "top_logprobs"}
        names["structured_outputs"] = next(iter(formats), "structured_outputs")
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        with renaming_fields(names):
            (prepared,) = self._prepare_generation(body, [prompt], fields)
        return [prepared]

    def tokenize(self, body: protocol.TokenizeRequest) -> dict[str, Any]:
        tokenizer = self._require_tokenizer(body)
        if (body.prompt is None) == (body.messages is None):
            raise InputError("Give either prompt or messages.", "prompt")
        prompt = Prompt(body.prompt) if body.messages is None else self._render(body)
        special = prompt.add_special_tokens if body.add_special_tokens is None else body.add_special_tokens
        if prompt.images:
            with renaming_fields({"prompt": "messages"}):
                prompt.add_special_tokens = special
                prompt.token_ids = self._input_processor.tokenize_with_images(prompt)
        tokens = array("i")  # a list of millions of ids would take ten times the memory
        for piece in [prompt.token_ids] if prompt.token_ids else tokenizer.encode_pieces(prompt.text or "", special):
            tokens.fromlist(piece)
        names = map(cache(tokenizer.hf.convert_ids_to_tokens), tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._max_model_len, "tokens": iter(tokens), "token_strs": names}

    def detokenize(self, body: protocol.DetokenizeRequest) -> dict[str, Any]:
        tokenizer = self._require_tokenizer(body)
        return {"prompt": LazyText(tokenizer.decode_pieces(self._token_ids.check(body.tokens, "tokens")))}

    def _require_tokenizer(self, body: protocol.RequestBody) -> Tokenizer:
        self.models.adapter_for(body)  # every adapter has the base model's tokenizer, but an unknown name is a 404
        if self.tokenizer is None:
            raise InputError("There is no tokenizer, because the server runs with --skip-tokenizer-init.")
        return self.tokenizer

    def _check_generation(self, body: GenerationRequest) -> None:
        if self.info.classifier:
            raise InputError("This model is a classifier, and generates no text. Use /classify or /rerank.", "model")
        if self.info.pooling:
            raise InputError("This model is served to embed, and generates no text. Use /v1/embeddings.", "model")
        if body.stream_options and not body.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")

    def split_prompts(self, given: Any, param: str) -> list[Prompt]:
        kinds = set() if isinstance(given, str) else set(map(type, given))
        if int in kinds and len(kinds) > 1:
            raise InputError(f"{param} must be a text, a list of token ids, or a list of either.", param)
        listed = given if kinds - {int} else [given]
        self.check_limit(param, "prompts", len(listed), "max_prompts")
        return [Prompt(each) if isinstance(each, str) else Prompt(None, each) for each in listed]

    def _render(self, body: ChatRequest | protocol.TokenizeRequest) -> Prompt:
        self.check_limit("messages", "messages", len(body.messages or ()), "max_messages")
        check_tool_count(len(body.tools or ()))
        variables = dict(self.settings.default_chat_template_kwargs or {})
        if body.documents:
            variables["documents"] = body.documents
        if effort := body.reasoning_effort:  # most templates know only one of these variables
            variables |= {"reasoning_effort": effort, **thinking_variables(effort != "none")}
        add_prompt = body.add_generation_prompt
        return render_chat(
            self.tokenizer,
            [_with_reasoning_content(message) for message in body.messages or ()],
            self._input_processor.images,
            chat_template=self.settings.chat_template,
            chat_template_content_format=self.settings.chat_template_content_format,
            add_generation_prompt=not body.continue_final_message if add_prompt is None else add_prompt,
            continue_final_message=body.continue_final_message,
            tools=body.tools,
            chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
            mm_processor_kwargs=body.mm_processor_kwargs,
        )

    def check_limit(self, param: str, what: str, count: int, setting: str) -> None:
        if count > (limit := getattr(self.settings, setting)):
            flag = "--" + setting.replace("_", "-")
            raise InputError(f"{param}: this server takes at most {limit} {what} ({flag}).", param)

    def _check_limits(self, body: GenerationRequest, num_prompts: int) -> None:
        choices, param = max((body.n or 1, "n"), (body.best_of or 1, "best_of"))
        self.check_limit(param, "choices for a prompt", choices, "max_n")
        self.check_limit(param, "choices in all", choices * num_prompts, "max_choices")
        self.check_limit("stop_token_ids", "stop tokens", len(body.stop_token_ids or ()), "max_stops")
        for param, what, given in (("stop", "stop string", body.stop), ("bad_words", "bad word", body.bad_words)):
            strings = list(items(param, given))
            self.check_limit(param, f"{what}s", len(strings), "max_stops")
            self.check_limit(param, f"characters in a {what}", max(map(len, strings), default=0), "max_stop_length")

    def _prepare_generation(
        self, body: GenerationRequest, prompts: list[Prompt], overrides: dict[str, Any]
    ) -> list[PreparedPrompt]:
        """Those `overrides` that are not None replace the body's sampling fields."""
        self._check_limits(body, len(prompts))
        given = {name: value for name in protocol.SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        given |= {name: value for name, value in overrides.items() if value is not None}
        max_tokens = DEFAULT_COMPLETION_TOKENS if isinstance(body, CompletionRequest) else None
        defaults: dict[str, Any] = {"max_tokens": max_tokens, **self._input_processor.model_defaults}
        if body.use_beam_search:  # the model's defaults are meant for random sampling
            defaults = {"max_tokens": defaults["max_tokens"]}
        params = SamplingParams(**defaults | given)
        # A default is reduced to fit the context, and so is the large value that agents send with every request.
        asked = 0 if isinstance(body, protocol.TranslatedChat) else given.get("max_tokens", 0)
        if params.truncate_prompt_tokens == -1 and asked:
            params.truncate_prompt_tokens = max(self._max_model_len - asked, 1)
        return self.prepare_prompts(body, prompts, len(prompts), params, asked)

    def prepare_prompts(
        self, body: ModelRequest, prompts: Iterable[Prompt], size: int, params: Params, max_tokens: int = 0
    ) -> list[PreparedPrompt]:
        """There are `size` prompts. `max_tokens` output tokens must fit after each one."""
        salt = body.cache_salt
        if salt and len(salt) > MAX_SALT_LENGTH:  # the engine would receive and hash it for each group of prompts
            salt = "sha256:" + hashlib.sha256(salt.encode()).hexdigest()  # too long to equal a salt that is not hashed
        options: Any = {"add_special_tokens": body.add_special_tokens, "truncation_side": body.truncation_side}
        options["prompt_adapter"] = self.models.prompt_adapters.get(body.model or "")
        prompts = (replace(prompt, cache_salt=salt, **options) for prompt in prompts)
        prepared_prompts, adapter = [], self.models.adapter_for(body)
        results = self._input_processor.read(prompts, [params] * size, [body.priority] * size, [adapter] * size)
        total_tokens = 0
        for index, result in enumerate(results):
            prefix = f"Prompt {index}: " if size > 1 else ""
            if isinstance(result, InputError):
                raise InputError(f"{prefix}{result}", result.param)
            if (count := len(result.prompt_token_ids)) + max_tokens > (limit := self._max_model_len):
                raise InputError(
                    f"{prefix}max_tokens is {max_tokens} and the prompt has {count} tokens. {context_exceeded(limit)} "
                    f"Ask for at most {limit - count}, or shorten the prompt.",
                    "max_tokens",
                )
            total_tokens += count
            self.check_limit("prompt", "prompt tokens in a request", total_tokens, "max_request_tokens")
            result.pack_logprobs = True
            prepared_prompts.append(result)
        return prepared_prompts


def thinking_variables(enabled: bool) -> dict[str, bool]:
    """The variables that turn a template's thinking on or off. The second is DeepSeek V3.1's."""
    return {"enable_thinking": enabled, "thinking": enabled}


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors name a field as the client did. `names` maps the engine's names to the client's."""
    try:
        yield
    except InputError as error:
        param = error.param or ""
        if param not in names:
            raise
        message = str(error) if param == "prompt" else str(error).replace(param, names[param], 1)
        raise InputError(message, names[param]) from None


def _with_reasoning_content(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send back the `reasoning` that they were given, and templates know it by its older name.

    gpt-oss's template reads `thinking`, which only recent versions of transformers fill in.
    """
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return {"thinking": reasoning} | message | {"reasoning_content": reasoning}
