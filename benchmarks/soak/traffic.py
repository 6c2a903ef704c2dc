"""Seeded requests. Each feature is drawn apart from the others, so that in time every pair of them meets."""

import random
import string
from typing import Any

from benchmarks.soak.evidence import Json, Request
from benchmarks.soak.forms import CHAT_FORMS, FORMS
from benchmarks.soak.images import chat_part, draw_picture
from benchmarks.soak.refusals import CHAT, COMPLETIONS
from benchmarks.soak.server import BASE, IMAGE_TOKEN

DECODINGS = {"greedy": 50, "sampled": 22, "n": 12, "best_of": 6, "beams": 10}
CHANCES = {
    "streamed": 0.5,
    "logprobs": 0.4,
    "echo": 0.15,
    "prompt_logprobs": 0.05,
    "stop strings": 0.15,
    "stop tokens": 0.1,
    "min_tokens": 0.1,
    "ignore_eos": 0.1,
    "penalties": 0.2,
    "logit_bias": 0.15,
    "allowed tokens": 0.1,
    "bad words": 0.05,
    "priority": 0.3,
    "cache_salt": 0.05,
    "truncation": 0.04,
    "reasoning": 0.15,
}
PROMPTS = {"text": 4, "token ids": 2, "several prompts": 1, "follow-up": 2}
KINDS = ("completion", "chat", "whole", "adapter", *DECODINGS, *CHANCES, *PROMPTS, *FORMS, *CHAT_FORMS)

# What the server refuses, what may leave no token to draw, and what may cut a form short.
NOT_WITH_BEAMS = {"logit_bias", "allowed tokens", "bad words"}
NOT_WITH_FORMS = {"allowed tokens", "bad words", "stop strings", "stop tokens", "truncation", "echo"}
LONGEST_FOLLOW_UP = 400
IMAGE_CHANCE = 0.4


class Traffic:
    def __init__(self, tokenizer: Any, image_processor: Any, adapters: list[str], seed: int) -> None:
        self.tokenizer = tokenizer
        self._image_processor = image_processor
        self._image_id = tokenizer.get_vocab().get(IMAGE_TOKEN)
        self._adapters = adapters
        rng = random.Random(seed)
        self._words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 5))) for _ in range(200)]
        self._words += ["é", "中文", "🙂"]
        self._prefixes = ["", "", *(self._text(rng, length) for length in (10, 20, 35, 50))]
        self._tokens = sorted(set(self._encode(" ".join(self._words))))
        self._closers = {str(self._encode(mark)[0]): 6 for mark in '"}]'}
        self._end_of_thought = self._encode("</think>")

    def request(self, rng: random.Random, earlier: list[int], repetitive: bool = False) -> Request:
        """`earlier` is a prompt with its answer, which a follow-up goes on from. A repetitive answer invites drafts."""
        chat, decoding = rng.random() < 0.45, _draw(rng, DECODINGS)
        features = {name for name, chance in CHANCES.items() if rng.random() < chance}
        features -= {"echo"} if chat else {"reasoning"}
        if repetitive:
            features.add(rng.choice(["allowed tokens", "logit_bias"]))
        body: Json = {"max_tokens": rng.choice([1, 4, 16, 24, 40, 64, 120]), "return_token_ids": True}
        request = Request(CHAT if chat else COMPLETIONS, body, {"chat" if chat else "completion", decoding})
        body |= self._decoding(rng, decoding)
        if decoding == "beams":
            features -= NOT_WITH_BEAMS
            body["max_tokens"] = min(body["max_tokens"], 24)
        elif rng.random() < 0.35:
            features -= NOT_WITH_FORMS
            self._add_form(rng, request, FORMS | CHAT_FORMS if chat else FORMS)
        if chat:
            body["messages"] = [
                {"role": "system", "content": rng.choice(self._prefixes)},
                {"role": "user", "content": self._text(rng, rng.randint(1, 20))},
            ]
            if self._image_processor and rng.random() < IMAGE_CHANCE:
                features.discard("truncation")  # it is refused if it would cut an image
                self._add_images(rng, request, body["messages"][-1])
        else:
            kind = _draw(rng, PROMPTS)
            kind = "text" if kind == "follow-up" and not 0 < len(earlier) < LONGEST_FOLLOW_UP else kind
            body["prompt"] = self._prompt(rng, kind, earlier)
            request.kinds.add(kind)
        if rng.random() < 0.4:
            request.adapter = rng.choice(self._adapters)
            request.kinds.add("adapter")
        body[rng.choice(["model", "lora_name"]) if request.adapter else "model"] = request.adapter or BASE
        for feature in sorted(features):
            body |= self._feature(rng, feature, body)
        request.kinds |= features | ({"whole"} if "streamed" not in features else set())
        return request

    def _add_form(self, rng: random.Random, request: Request, forms: Json) -> None:
        assert isinstance(request.body, dict)
        kind = rng.choice(list(forms))
        fields, request.form = forms[kind](rng)
        request.body |= fields | {"max_tokens": rng.choice([8, 120, 120, 160])}
        request.kinds.add(kind)
        if request.path == CHAT and rng.random() < 0.8:  # or a random model would mostly think until its tokens ran out
            request.body.setdefault("chat_template_kwargs", {"opening": "<think></think>"})
        if kind in ("JSON object", "required tool"):  # nothing else would bring a random model to an end
            request.body["logit_bias"] = self._closers
        if kind == "strict tool":
            request.body |= {"logit_bias": {str(self.tokenizer.eos_token_id): 5}, "max_tokens": 40}

    def _add_images(self, rng: random.Random, request: Request, message: Json) -> None:
        drawn = [draw_picture(rng, self._image_processor) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
        request.pictures = [picture for _, picture in drawn]
        request.kinds |= {kind for kind, _ in drawn} | ({"several images"} if len(drawn) > 1 else set())
        parts = [chat_part(picture.file) for picture in request.pictures]
        parts.insert(rng.randint(0, len(parts)), {"type": "text", "text": message["content"]})
        message["content"] = parts

    def _decoding(self, rng: random.Random, kind: str) -> Json:
        if kind == "greedy":
            return {"temperature": 0}
        if kind == "beams":
            width, stopping = rng.randint(2, 5), rng.choice([True, False, "never"])
            ranking = {"length_penalty": rng.choice([0, 1, 2]), "early_stopping": stopping}
            return {"use_beam_search": True, "best_of": width, "n": rng.randint(1, width), **ranking}
        fields: Json = {"temperature": rng.choice([0.2, 0.8, 1.5]), "seed": rng.choice([None, rng.getrandbits(60)])}
        fields |= rng.choice([{}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 50, "top_p": 0.9}])
        return fields | {"sampled": {}, "n": {"n": rng.randint(2, 5)}, "best_of": {"n": 2, "best_of": 4}}[kind]

    def _prompt(self, rng: random.Random, kind: str, earlier: list[int]) -> object:
        def text() -> str:
            return rng.choice(self._prefixes) + self._text(rng, rng.randint(1, 20))

        match kind:
            case "token ids":  # half of them end with a block, and so may be cached whole
                token_ids = self._encode(text())
                return token_ids[: rng.choice([len(token_ids), 16, len(token_ids), 32])]
            case "several prompts":
                return [text() for _ in range(rng.randint(2, 3))]
            case "follow-up":
                return [token for token in earlier if token != self._image_id] + self._encode(self._text(rng, 2))
        return text()

    def _feature(self, rng: random.Random, feature: str, body: Json) -> Json:
        biases = body.get("logit_bias", {})
        match feature:
            case "streamed":
                return {
                    "stream": True,
                    "stream_options": {"include_usage": True, "continuous_usage_stats": rng.random() < 0.2},
                }
            case "logprobs":
                count = rng.choice([0, 1, 5, 20])
                return {"logprobs": True, "top_logprobs": count} if "messages" in body else {"logprobs": count}
            case "echo" | "ignore_eos":
                return {feature: True}
            case "prompt_logprobs":
                return {feature: rng.randint(0, 2)}
            case "stop strings":
                stops = ["".join(rng.choices("abcde ", k=2)) for _ in range(3)]
                return {"stop": stops, "include_stop_str_in_output": rng.random() < 0.3}
            case "stop tokens":
                return {"stop_token_ids": rng.sample(self._tokens[1::2], 20)}
            case "min_tokens":
                return {feature: rng.randint(1, min(body["max_tokens"], 30))}
            case "penalties":
                names = {"repetition_penalty": (0.7, 1.5), "frequency_penalty": (-1, 1), "presence_penalty": (-1, 2)}
                return {name: rng.uniform(*names[name]) for name in rng.sample(list(names), rng.randint(1, 3))}
            case "logit_bias":
                favoured = {str(token): rng.choice([-100, 3, 8, 30]) for token in rng.sample(self._tokens, 3)}
                return {feature: favoured | biases}
            case "allowed tokens":  # none of them is a stop token, which min_tokens would bar
                return {"allowed_token_ids": rng.sample(self._tokens[::2], rng.choice([2, 2, 3, 30]))}
            case "bad words":  # longer than a token, so that they bar one allowed token at a time
                return {"bad_words": [" ".join(rng.sample(self._words, 2))]}
            case "priority":
                return {feature: rng.randint(-2, 2)}
            case "cache_salt":
                return {feature: rng.choice(["pepper", "salt"])}
            case "truncation":
                return {"truncate_prompt_tokens": rng.randint(1, 40)}
            case "reasoning":
                nudge = {} if "use_beam_search" in body else {"logit_bias": {str(self._end_of_thought[0]): 5} | biases}
                return {"chat_template_kwargs": {"opening": "<think>"}, **nudge}
        raise ValueError(feature)

    def _text(self, rng: random.Random, words: int) -> str:
        return "".join(f" {word}" for word in rng.choices(self._words, k=words))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


def _draw(rng: random.Random, weights: dict[str, int]) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]
