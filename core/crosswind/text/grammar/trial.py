"""The process that tries grammars out for `Checker`. It reads and writes lines of JSON, and ends with its input."""

import json
import resource
import signal
import sys
import threading
import time
from typing import Any

from llguidance import LLTokenizer

from crosswind.structured_outputs import StructuredOutputsParams
from crosswind.text.grammar.source import grammar_source
from crosswind.text.grammar.token_table import SPECIAL, complaint, ll_tokenizer, new_matcher

STACK_BYTES = 2 << 20  # less than the engine's threads have, so what fits here fits there


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()


def _serve() -> None:
    if not (line := sys.stdin.buffer.readline()):
        return
    size, special_tokens, seconds = json.loads(line)
    tokenizer = _bare_tokenizer(size, special_tokens)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it counts CPU time, and ends the process
        print(json.dumps(_try(tokenizer, special_tokens, *json.loads(line))), flush=True)


def _bare_tokenizer(size: int, special_tokens: dict[str, int]) -> LLTokenizer:
    """Single bytes can spell whatever the real tokens can, and are far quicker to set up."""
    names = {token_id: SPECIAL + name.encode() for name, token_id in special_tokens.items()}
    table = [names.get(token_id, b"") for token_id in range(size)] + [bytes([byte]) for byte in range(255)] + [b""]
    return ll_tokenizer(table, len(table), [len(table) - 1])


def _try(tokenizer: LLTokenizer, special_tokens: dict[str, int], fields: dict[str, Any], is_reasoning: bool) -> Any:
    """The source and the seconds that it took, or why it is refused."""
    try:
        source = grammar_source(StructuredOutputsParams(**fields), is_reasoning, special_tokens)
        began = time.process_time()
        matcher = new_matcher(tokenizer, source)
    except RecursionError:
        return "it is nested too deeply"
    except ValueError as error:
        return str(error)
    matcher.compute_bitmask()
    return complaint(matcher) if matcher.is_error() else (source, time.process_time() - began)


if __name__ == "__main__":
    main()
