"""What a request asks of the model: jobs for the engine, or only the tokenizer's work. Any thread may call it."""

from typing import Any, Protocol

from crosswind.engine.messages import EngineInfo
from crosswind.entrypoints.openai.errors import ApiError
from crosswind.entrypoints.openai.protocol import (
    SAMPLING_FIELDS,
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from crosswind.entrypoints.openai.settings import Settings
from crosswind.errors import InputError
from crosswind.sampling_params import SamplingParams
from crosswind.text.chat import render_chat
from crosswind.text.intake import Intake, Job
from crosswind.text.prompts import Prompt, Vocabulary
from crosswind.text.tokenizer import Tokenizer

DEFAULT_COMPLETION_TOKENS = 16


class Model(Protocol):
    """A running model, whether its engine is a process or a thread."""

    info: EngineInfo
    tokenizer: Tokenizer | None
    intake: Intake


class Reader:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._context = model.info.max_model_len
        self._vocabulary = Vocabulary(max(model.info.vocab_size, len(model.tokenizer.hf) if model.tokenizer else 0))

    def check_model(self, body: Body) -> None:
        names = self._settings.served_model_name
        if body.model and body.model not in names:
            raise ApiError(404, f"The model {body.model!r:.200} is not served here. Use: {', '.join(names)}.", "model")

    def completion(self, body: CompletionRequest) -> list[Job]:
        given: Any = body.prompt
        kinds = set() if isinstance(given, str) else set(map(type, given))
        if int in kinds and len(kinds) > 1:
            raise InputError("prompt must be a text, a list of token ids, or a list of either.", "prompt")
        listed = given if kinds - {int} else [given]
        _check_limit("prompt", "prompts", len(listed), self._settings.max_prompts, "--max-prompts")
        prompts = [Prompt(each) if isinstance(each, str) else Prompt(None, each) for each in listed]

        fields = {"logprobs": body.logprobs}
        if body.echo and body.prompt_logprobs is None:
            fields["prompt_logprobs"] = body.logprobs
        if body.echo and body.max_tokens == 0:
            fields["max_tokens"] = 1  # the engine always draws a token, and the answer leaves it out
        jobs = self._jobs(body, prompts, fields, DEFAULT_COMPLETION_TOKENS)
        params = jobs[0].params
        if body.echo or body.return_token_ids or params.prompt_logprobs is not None:
            # Every choice repeats its prompt, so a small request could ask for gigabytes that cost the engine nothing.
            entries = sum(len(job.prompt_token_ids) for job in jobs) * (1 + (params.prompt_logprobs or 0))
            limit, what = self._settings.max_body_bytes // 4, "repeated prompt tokens and logprobs"
            _check_limit("n", what, entries * (params.n - 1), limit, "a quarter of --max-body-bytes")
        return jobs

    def chat(self, body: ChatRequest) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.", "top_logprobs")
        variables = {name: value for name in ("documents", "reasoning_effort") if (value := getattr(body, name))}
        fields = {
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "max_tokens": body.max_completion_tokens,
        }
        names = {"prompt": "messages", "logprobs": "top_logprobs"}
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        try:
            return self._jobs(body, [self._render(body, variables)], fields, None)
        except InputError as error:  # under the name that the client used
            ours = error.param or ""
            theirs = names.get(ours, ours)
            raise InputError(str(error) if ours == "prompt" else str(error).replace(ours, theirs, 1), theirs) from None

    def tokenize(self, body: TokenizeRequest) -> dict[str, Any]:
        tokenizer = self._tokenizer()
        if (body.prompt is None) == (body.messages is None):
            raise InputError("Give either prompt or messages.", "prompt")
        prompt = Prompt(body.prompt) if body.messages is None else self._render(body, {})
        special = prompt.add_special_tokens if body.add_special_tokens is None else body.add_special_tokens
        tokens = prompt.token_ids or tokenizer.encode([prompt.text or ""], special)[0]
        names = tokenizer.hf.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._context, "tokens": tokens, "token_strs": names}

    def detokenize(self, body: DetokenizeRequest) -> dict[str, Any]:
        return {"prompt": self._tokenizer().decode(self._vocabulary.check(body.tokens, "tokens"))}

    def _tokenizer(self) -> Tokenizer:
        if self._model.tokenizer is None:
            raise InputError("There is no tokenizer, because the server runs with --skip-tokenizer-init.")
        return self._model.tokenizer

    def _render(self, body: ChatRequest | TokenizeRequest, variables: dict[str, Any]) -> Prompt:
        opens_turn = body.add_generation_prompt
        return render_chat(
            self._model.tokenizer,
            body.messages or [],
            chat_template=self._settings.chat_template,
            add_generation_prompt=not body.continue_final_message if opens_turn is None else opens_turn,
            continue_final_message=body.continue_final_message,
            chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
        )

    def _jobs(
        self, body: CompletionRequest | ChatRequest, prompts: list[Prompt], fields: dict[str, Any], length: int | None
    ) -> list[Job]:
        """`fields` replace the body's own where they are not None. `length` is the route's default `max_tokens`."""
        self._check_limits(body, len(prompts))
        given = {name: value for name in SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        given |= {name: value for name, value in fields.items() if value is not None}
        defaults: dict[str, Any] = {"max_tokens": length, **self._model.intake.model_defaults}
        params = SamplingParams(**defaults | given)
        asked = given.get("max_tokens", 0)  # a default is cut to fit, but what was asked for must fit
        if params.truncate_prompt_tokens == -1 and asked:
            params.truncate_prompt_tokens = max(self._context - asked, 1)
        for prompt in prompts:
            prompt.cache_salt, prompt.add_special_tokens = body.cache_salt, body.add_special_tokens

        jobs = []
        read = self._model.intake.read(prompts, [params] * len(prompts), [body.priority] * len(prompts))
        for index, job in enumerate(read):
            if isinstance(job, Job) and (count := len(job.prompt_token_ids)) + asked > self._context:
                job = InputError(
                    f"max_tokens is {asked} and the prompt has {count} tokens, but the model's maximum context length "
                    f"is {self._context} tokens. Ask for at most {self._context - count}, or shorten the prompt.",
                    "max_tokens",
                )
            if isinstance(job, InputError):
                raise InputError(f"Prompt {index}: {job}" if len(prompts) > 1 else str(job), job.param)
            jobs.append(job)
        return jobs

    def _check_limits(self, body: GenerationRequest, prompts: int) -> None:
        if body.stream_options and not body.stream:
            raise InputError("stream_options needs stream to be true.", "stream_options")
        limits, n = self._settings, body.n or 1
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        _check_limit("n", "choices for a prompt", n, limits.max_n, "--max-n")
        _check_limit("n", "choices in all", n * prompts, limits.max_choices, "--max-choices")
        _check_limit("stop", "stop strings", len(stops), limits.max_stops, "--max-stops")
        longest = max(map(len, stops), default=0)
        _check_limit("stop", "characters in a stop string", longest, limits.max_stop_length, "--max-stop-length")
        _check_limit("stop_token_ids", "stop tokens", len(body.stop_token_ids or ()), limits.max_stops, "--max-stops")


def _check_limit(param: str, what: str, count: int, limit: int, flag: str) -> None:
    if count > limit:
        raise InputError(f"{param}: this server takes at most {limit} {what} ({flag}).", param)
