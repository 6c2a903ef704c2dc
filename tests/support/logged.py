"""What Crosswind warns of. Its logger may not propagate, so `caplog` would miss it."""

import logging
from contextlib import contextmanager

from crosswind.log import logger


@contextmanager
def logged_warnings():
    handler, messages = logging.Handler(logging.WARNING), []
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
