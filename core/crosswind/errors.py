"""What Crosswind raises. Bad input is always a plain `ValueError`."""


class DeviceError(RuntimeError):
    """The device cannot be used. The message says why, and what to do about it."""


class EngineError(RuntimeError):
    """A request was accepted, but the engine could not finish it."""
