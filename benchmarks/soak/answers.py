"""Reads an answer, streamed or whole, and checks all that can be checked without the model."""

import json
import re
from collections import defaultdict
from typing import Any

from benchmarks.soak.agents import read_agent_answer
from benchmarks.soak.evidence import Check, Choice, Fault, Json, Request, require
from benchmarks.soak.refusals import MESSAGES, RESPONSES
from benchmarks.soak.server import IMAGE_TOKEN, TEMPLATE

BEFORE_ASCII = re.compile(r"^[^!-~]+")


def read_answer(request: Request, status: int, data: bytes, tokenizer: Any) -> list[Choice]:
    """The choices, if the request generates. Raises `Fault`."""
    if status != request.status:
        raise Fault(Check.SERVER_ERRORS if status >= 500 else Check.ANSWERS, f"Status {status}: {data!r:.300}")
    try:
        if status != 200:
            _check_error(request.path, status, json.loads(data))
        elif request.check:
            request.check(json.loads(data))
        elif request.chat:
            choice = read_agent_answer(request, data, len(_prompt_ids(request, 0, tokenizer)))
            _check_form(request, choice)
            return [choice]
        elif isinstance(request.body, dict) and request.path.endswith("completions"):
            choices = _choices(request.body, _chunks(data) if request.body.get("stream") else [json.loads(data)])
            for index, choice in enumerate(choices):
                _check_prompt(request, index, choice, tokenizer)
                _check_tokens(request.body, choice)
                _check_text(request.body, choice, tokenizer)
                _check_form(request, choice)
            return choices
    except (ValueError, LookupError, TypeError) as error:
        raise Fault(Check.ANSWERS, f"The answer cannot be read ({error!r}): {data!r:.300}") from None
    return []


def _check_error(path: str, status: int, body: Json) -> None:
    if path.startswith(MESSAGES):
        require(body["type"] == "error" and body["error"]["type"].islower(), "The error is not Anthropic's.")
    elif path.startswith(RESPONSES):
        require(isinstance(body["error"]["code"], str | None), "The error's code is not a string.")
    else:
        require(body["error"]["code"] == status, "The error's code is not its status.")


def _chunks(data: bytes) -> list[Json]:
    *events, done, end = data.split(b"\n\n")
    require((done, end) == (b"data: [DONE]", b""), "The stream does not end with [DONE].")
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events if not event.startswith(b":")]
    if "error" in chunks[-1]:
        raise Fault(Check.SERVER_ERRORS, f"The stream ends in an error: {chunks[-1]['error']}")
    return chunks


def _choices(body: Json, chunks: list[Json]) -> list[Choice]:
    choices: dict[int, Choice] = defaultdict(lambda: _with_prompt(Choice(), chunks[0]))
    for chunk in chunks:
        for part in chunk["choices"]:
            _extend(choices[part["index"]], part)
    prompts = len(body["prompt"]) if _has_several_prompts(body) else 1
    require(sorted(choices) == list(range(prompts * body.get("n", 1))), f"The choices are {sorted(choices)}.")
    counted, sent = chunks[-1]["usage"]["completion_tokens"], sum(len(each.token_ids) for each in choices.values())
    require(counted == sent, f"usage counts {counted} tokens, but {sent} came.")
    return [choices[index] for index in sorted(choices)]


def _with_prompt(choice: Choice, part: Json) -> Choice:
    """A chat tells of its prompt once, and a completion with each choice."""
    choice.prompt_ids += part.get("prompt_token_ids") or ()
    choice.scored_prompt += [int(next(iter(position))) for position in part.get("prompt_logprobs") or () if position]
    return choice


def _extend(choice: Choice, part: Json) -> None:
    require(choice.finish_reason is None, "A choice goes on after its end.")
    choice.finish_reason, choice.stop_reason = part["finish_reason"], part.get("stop_reason")
    _with_prompt(choice, part)
    choice.token_ids += part.get("token_ids") or ()
    message = part.get("message") or part.get("delta") or {}
    choice.text += part.get("text") or message.get("content") or ""
    choice.reasoning += message.get("reasoning") or ""
    for call in message.get("tool_calls") or ():
        if "id" in call:
            choice.calls.append({"name": call["function"]["name"], "arguments": ""})
        choice.calls[call.get("index", -1)]["arguments"] += call["function"]["arguments"]
    if scores := part["logprobs"]:
        choice.logprobs += scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content", ())]


def _check_prompt(request: Request, index: int, choice: Choice, tokenizer: Any) -> None:
    """The reference goes on from the prompt that the server reports, which must therefore be the one that was sent."""
    if "messages" in request.body or request.body.get("prompt"):
        sent = _prompt_ids(request, index, tokenizer)
        require(choice.prompt_ids == sent, f"It answers the prompt {choice.prompt_ids}, not {sent}.")


def _prompt_ids(request: Request, index: int, tokenizer: Any) -> list[int]:
    body = request.chat or request.body
    if "messages" in body:
        variables = {"chat_template": TEMPLATE, "tools": body.get("tools"), **body.get("chat_template_kwargs", {})}
        text, *others = tokenizer.apply_chat_template(body["messages"], tokenize=False, **variables).split(IMAGE_TOKEN)
        for picture, following in zip(request.pictures, others, strict=True):
            text += IMAGE_TOKEN * picture.tokens + following
        sent = tokenizer.encode(text, add_special_tokens=False)
    else:
        sent = body["prompt"][index // body.get("n", 1)] if _has_several_prompts(body) else body["prompt"]
        sent = tokenizer.encode(sent) if isinstance(sent, str) else sent
    return sent[-body.get("truncate_prompt_tokens", 0) :]


def _has_several_prompts(body: Json) -> bool:
    return isinstance(prompt := body.get("prompt"), list) and isinstance(prompt[0], str)


def _check_tokens(body: Json, choice: Choice) -> None:
    count, reason = len(choice.token_ids), choice.finish_reason
    require(reason in ("stop", "length", "tool_calls"), f"finish_reason is {reason}.")
    right = count == body["max_tokens"] if reason == "length" else 0 < count <= body["max_tokens"]
    require(right, f"It has {count} tokens of {body['max_tokens']}, and finish_reason is {reason}.")
    stops = set(body.get("stop_token_ids", ()))
    require(stops.isdisjoint(choice.token_ids[:-1]), "It goes on after a stop token.")
    if allowed := body.get("allowed_token_ids"):
        require(set(choice.token_ids) <= set(allowed), "It has a token that is not allowed.")
    if "prompt_logprobs" in body:
        require(choice.scored_prompt == choice.prompt_ids[1:], "prompt_logprobs are not those of the prompt's tokens.")
    if "logprobs" in body:
        wanted = count + (len(choice.prompt_ids) if body.get("echo") else 0)
        require(len(choice.logprobs) == wanted, f"It has {len(choice.logprobs)} logprobs for {wanted} tokens.")


def _check_text(body: Json, choice: Choice, tokenizer: Any) -> None:
    """Only a completion's text is simply that of its tokens. How it begins depends on how the prompt ends."""
    if "prompt" not in body or body.get("echo"):
        return
    keeps_stop = body.get("include_stop_str_in_output")
    by_string = isinstance(choice.stop_reason, str)
    drops_last = choice.finish_reason == "stop" and not by_string and not keeps_stop
    token_ids = choice.token_ids[:-1] if drops_last else choice.token_ids
    decoded = tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    decoded, text = BEFORE_ASCII.sub("", decoded), BEFORE_ASCII.sub("", choice.text)
    require(decoded.startswith(text) if by_string else decoded == text, f"The text is {text!r}, not {decoded!r}.")
    if not keeps_stop and "min_tokens" not in body:
        require(not any(stop in choice.text for stop in body.get("stop", ())), f"{text!r} holds a stop string.")


def _check_form(request: Request, choice: Choice) -> None:
    if request.form and choice.finish_reason != "length":
        try:
            request.form(choice)
        except ValueError as error:
            raise Fault(Check.FORMS, f"{choice.calls or choice.text!r}: {error}") from None
