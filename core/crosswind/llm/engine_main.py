"""The engine's own process: `EngineProcess` starts this module. It has no tokenizer."""

import gc
import os
import shutil
import signal
import sys
import threading
import time

import msgspec
import zmq

from crosswind.config import EngineConfig
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.startup import prepare, start
from crosswind.errors import DeviceError
from crosswind.llm import link
from crosswind.log import logger, show_log
from crosswind.text.grammar.matchers import GrammarMatchers

PARENT_CHECK_SECONDS = 0.5
LAST_WORD_MS = 5000
IDLE_CHECK_MS = 1000


def main() -> int:
    # A terminal or a service manager signals every process at once, and the owner may have requests to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orders = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=link.Orders)
    threading.Thread(target=_die_with_parent, args=(orders.parent, orders.folder), daemon=True).start()
    logger.setLevel(orders.log_level)
    show_log()

    context = zmq.Context()
    commands, events = link.open_socket(context, zmq.PULL), link.open_socket(context, zmq.PUSH)
    for socket, address in zip((commands, events), link.addresses(orders.folder), strict=True):
        socket.connect(address)
    try:
        config = EngineConfig(**orders.config)
        engine = start(prepare(config, allow_fallback=orders.allow_fallback))
        gc.freeze()  # or a full collection would walk all of torch between two steps
        events.send(msgspec.msgpack.encode(link.Ready(engine.info)))
        _serve(engine, commands, events, has_workers=config.tensor_parallel_size > 1)
    except Exception as error:
        events.send(msgspec.msgpack.encode(_last_word(error)))
    context.destroy(LAST_WORD_MS)
    return 1


def _serve(engine: Engine, commands: zmq.Socket[bytes], events: zmq.Socket[bytes], has_workers: bool) -> None:
    decode, encode = msgspec.msgpack.Decoder(link.Command).decode, msgspec.msgpack.Encoder().encode
    obeyed = 0
    while True:
        while not engine.busy and not commands.poll(IDLE_CHECK_MS if has_workers else None):
            engine.check_device()  # or a worker's death would go unnoticed until the next request
        while (message := link.receive(commands)) is not None:
            _obey(engine, decode(message))
            obeyed += 1
        progress = engine.step() if engine.busy else EngineOutputs()
        events.send(encode(link.StepReport(progress, engine.stats(), time.monotonic(), obeyed, engine.busy)))


def _obey(engine: Engine, command: link.Command) -> None:
    match command:
        case link.Add():
            for request in command.unpack():
                engine.add(request)
        case link.UseVocabulary(table, eos_ids):
            engine.grammars = GrammarMatchers(engine.info.vocab_size, eos_ids, lambda: table)
        case link.Abort():
            engine.abort(command.request_ids)
        case link.ResetPrefixCache():
            engine.reset_prefix_cache()


def _last_word(error: Exception) -> link.Stopped:
    reason = str(error).encode(errors="backslashreplace").decode()  # a path need not be Unicode
    for kind in (DeviceError, ValueError, OSError):
        if isinstance(error, kind):
            logger.debug("The error arose here:", exc_info=True)
            return link.Stopped(kind.__name__, reason)
    logger.exception("The engine has stopped.")
    return link.Stopped("EngineError", f"The engine has stopped after {type(error).__name__}: {reason}")


def _die_with_parent(parent: int, folder: str) -> None:
    """Watching a pipe would not do: a fork of the parent would hold it open."""
    while os.getppid() == parent:
        time.sleep(PARENT_CHECK_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main())
