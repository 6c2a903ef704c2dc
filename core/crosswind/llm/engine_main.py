"""The main loop of an engine process, which `EngineProcess` starts."""

import gc
import time

from crosswind.distributed.placement import apply_environment
from crosswind.engine.engine import Engine
from crosswind.engine.messages import EngineOutputs
from crosswind.engine.startup import prepare, start
from crosswind.errors import DeviceError
from crosswind.llm.channel import Channel
from crosswind.llm.command_queue import CommandQueue
from crosswind.llm.commands import CommandResult, EngineExit, StepReport, execute
from crosswind.llm.engine_plan import EnginePlan
from crosswind.log import configure_logging, logger
from crosswind.weights.finding import check_file_digests

# Between two steps, the time for receiving commands, and again for executing them. The limit ensures that adding
# thousands of requests does not pause the running ones.
COMMAND_SECONDS = 0.02
EXIT_LINGER_MS = 5000
IDLE_CHECK_MS = 1000


def main(encoded_plan: bytes, folder: str, log_level: int) -> None:
    logger.setLevel(log_level)
    configure_logging()
    channel = Channel(folder)
    try:
        plan = EnginePlan.decode(encoded_plan)
        apply_environment(plan.environment)
        launch = prepare(plan.config, allow_fallback=plan.allow_fallback)
        check_file_digests(launch.setup.folder, plan.file_digests)
        engine = start(launch)
        gc.freeze()  # or a full collection would walk all of torch between two steps
        channel.send(CommandResult(engine.info))
        _serve(engine, channel, has_workers=launch.setup.world_size > 1)
    except Exception as error:
        channel.send(EngineExit.after(error, DeviceError, ValueError, OSError))
    channel.close(EXIT_LINGER_MS)


def _serve(engine: Engine, channel: Channel, has_workers: bool) -> None:
    commands = CommandQueue()
    while True:
        while not (engine.busy or commands) and not channel.incoming.poll(IDLE_CHECK_MS if has_workers else None):
            engine.check_device()  # or a worker's death would go unnoticed until the next request
        deadline = time.monotonic() + COMMAND_SECONDS
        while time.monotonic() < deadline and (command := channel.receive()) is not None:
            commands.push(command)
        deadline = time.monotonic() + COMMAND_SECONDS
        while time.monotonic() < deadline and commands:
            channel.send(CommandResult(execute(engine, commands.pop())))
        outputs = engine.step() if engine.busy else EngineOutputs()
        channel.send(StepReport(outputs, engine.stats(), time.monotonic(), engine.busy))
