"""From what the user asked for to a running engine: `prepare` decides everything, then `start` touches the device."""

from crosswind.engine.startup.factory import start
from crosswind.engine.startup.launch import Launch, prepare

__all__ = ["Launch", "prepare", "start"]
