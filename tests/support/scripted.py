"""A server whose model says what the prompt tells it to, under a published chat template.

The prompt holds a reply in `[[...]]` for each turn. The model takes the first, or the one after as many as there are
tool results. If a grammar forbids a token, it takes the lowest that is allowed.
"""

import json
import math
import re
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import tokenizers

from crosswind.backend import Backend, Capabilities, Feature, hookimpl, option
from crosswind.backend.contract import Deferred
from crosswind.backend.step import StepResult, TopLogprobs
from tests.support.paced import ExecutorWithoutModel, install

WAIT, FAIL, END = "<|wait|>", "<|fail|>", "<|im_end|>"
"""In a reply, the first makes its step take several keep-alive intervals, and the second gets NaN logits."""
KEEP_ALIVE_SECONDS = 0.1
SERVE = f"""
from crosswind.entrypoints import cli
from crosswind.entrypoints.openai import transport
transport.KEEP_ALIVE_SECONDS = {KEEP_ALIVE_SECONDS}
cli.main()
"""


def script(*replies):
    return " ".join(f"[[{reply}]]" for reply in replies)


def tool_call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def scripted_server(folder, *flags, context=4096, key="key", template="qwen3", special_tags=()):
    # The engine's process imports this module too, and needs neither of these.
    from tests.support.front_end import small_tokenizer
    from tests.support.server import CONFIG, Server

    path = Path(find_spec("trl").origin).parent / "chat_templates" / f"{template}.jinja"
    tokenizer = small_tokenizer("byte-level", chat_template=path.read_text("utf-8"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    special = ["<|im_start|>", WAIT, FAIL, *special_tags]
    tokenizer.add_special_tokens({"eos_token": END, "additional_special_tokens": special})
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": context}
    Path(folder, "config.json").write_text(json.dumps(CONFIG | sizes))
    install(folder, "scripted")
    flags = ("--device", "scripted", "--scripted-tokenizer", Path(folder, "tokenizer.json"), *flags)
    flags += ("--load-format", "dummy", "--served-model-name", "local")
    return Server(folder, folder, *flags, key=key, command=(sys.executable, "-c", SERVE, "serve"))


@dataclass(frozen=True)
class ScriptedOptions:
    scripted_tokenizer: str = option("", "The model's tokenizer.json.")


class ScriptedExecutor(ExecutorWithoutModel):
    def __init__(self, setup):
        self._tokenizer = tokenizers.Tokenizer.from_file(setup.options.scripted_tokenizer)
        self._rows = {}

    def submit(self, step):
        self._rows |= {each.row: (each.prompt_length, self._reply(each)) for each in step.admitted}
        token_ids = []
        for row, start, new, count in zip(step.rows, step.starts, step.q_lens, step.logit_counts, strict=True):
            prompt_length, reply = self._rows[row]
            token_ids += [reply[min(start + new - prompt_length, len(reply) - 1)]] if count else []
        tokens = list(map(self._tokenizer.id_to_token, token_ids))
        time.sleep(4 * KEEP_ALIVE_SECONDS * (WAIT in tokens))
        self._result = result = StepResult(token_ids, [math.nan if token == FAIL else -1.0 for token in tokens], {})
        result.top.update(dict.fromkeys(range(len(token_ids)), TopLogprobs(1, [], [])))  # for those that ask
        return Deferred(lambda: result)

    def guide(self, guidance):
        for index, bits in zip(*guidance.masks or (), strict=True):
            allowed = np.unpackbits(bits.view(np.uint8), bitorder="little")
            if not allowed[self._result.token_ids[index]]:
                self._result.token_ids[index] = int(allowed.argmax())

    def _reply(self, admission):
        prompt = self._tokenizer.decode(list(admission.token_ids[: admission.prompt_length]), skip_special_tokens=False)
        replies = re.findall(r"\[\[(.*?)\]\]", prompt, re.DOTALL) or ["Hello."]
        reply = replies[min(prompt.count("<tool_response>"), len(replies) - 1)]
        return self._tokenizer.encode(reply + END, add_special_tokens=False).ids


class ScriptedBackend(Backend):
    name = "scripted"
    contract_version = 1
    automatic = False
    options = ScriptedOptions

    def probe(self):
        return None

    def capabilities(self, options):
        return Capabilities(features=frozenset({Feature.GUIDANCE}))

    def executor(self, setup):
        return ScriptedExecutor(setup)


@hookimpl
def crosswind_backends():
    return [ScriptedBackend()]
