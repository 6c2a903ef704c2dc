"""The one logger of Crosswind and its backends."""

import logging
import os

logger = logging.getLogger("crosswind")


def configure_logging() -> None:
    """Send the log to standard error, unless the application has set up logging of its own."""
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s crosswind: %(message)s", "%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.propagate = False
    if logger.level == logging.NOTSET:
        name = os.environ.get("CROSSWIND_LOGGING_LEVEL") or os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
        level = logging.getLevelName(name.upper())
        logger.setLevel(level if isinstance(level, int) else logging.INFO)
