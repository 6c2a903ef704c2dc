"""The child process that compiles grammars for `GrammarChecker`. It ends when its socket is closed."""

import json
import resource
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.checker import CheckedGrammar, Refusal
from crosswind.text.grammar.plain_strings import can_derive_masks
from crosswind.text.grammar.to_lark import GrammarWriter, SchemaError
from crosswind.text.grammar.token_table import SPECIAL, error_message, ll_tokenizer, new_matcher

STACK_BYTES = 2 << 20  # less than the engine's threads have, so what fits here fits there


def main(vocab_size: int, special_tokens: dict[str, int], max_seconds: float, parent: socket.socket) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    with Connection(parent.detach()) as connection:
        thread = threading.Thread(target=_serve, args=(vocab_size, special_tokens, max_seconds, connection))
        thread.start()
        thread.join()


def _serve(vocab_size: int, special_tokens: dict[str, int], max_seconds: float, parent: Connection) -> None:
    tokenizer = _byte_tokenizer(vocab_size, special_tokens)
    with suppress(EOFError, ConnectionError):
        while True:
            request = parent.recv()
            signal.setitimer(signal.ITIMER_PROF, max_seconds)  # it counts CPU time, and ends the process
            parent.send(_compile(tokenizer, special_tokens, *json.loads(request)))
            signal.setitimer(signal.ITIMER_PROF, 0)


def _byte_tokenizer(size: int, special_tokens: dict[str, int]) -> LLTokenizer:
    """Single bytes can spell whatever the real tokens can, and are far quicker to set up."""
    names = {token_id: SPECIAL + name.encode() for name, token_id in special_tokens.items()}
    table = [names.get(token_id, b"") for token_id in range(size)] + [bytes([byte]) for byte in range(255)] + [b""]
    return ll_tokenizer(table, len(table), [len(table) - 1])


def _compile(
    tokenizer: LLTokenizer, special_tokens: dict[str, int], fields: dict[str, Any], is_reasoning: bool
) -> CheckedGrammar | Refusal:
    try:
        params = StructuredOutputsParams(**fields)
        source = GrammarWriter(tokenizer, special_tokens).write(params, is_reasoning)
        began = time.process_time()
        matcher = new_matcher(tokenizer, source)
    except RecursionError:
        return Refusal("it is nested too deeply")
    except SchemaError as error:
        if error.tool is not None:
            return Refusal(str(error), f"tool {error.tool!r:.200}", "tools")
        return Refusal(str(error), "JSON schema")
    except ValueError as error:
        return Refusal(str(error))
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        return Refusal(error_message(matcher))
    seconds = time.process_time() - began
    return CheckedGrammar(source, seconds, can_derive_masks(params), _can_roll_back(matcher, mask))


def _can_roll_back(matcher: LLMatcher, mask: bytes) -> bool:
    """One attempt is enough, because llguidance refuses every rollback if any rule has `stop` or `max_tokens`."""
    bits = int.from_bytes(mask, "little")
    first_allowed_token = (bits & -bits).bit_length() - 1
    return bool(bits) and matcher.consume_token(first_allowed_token) and matcher.rollback(1)
