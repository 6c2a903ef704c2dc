"""Starts a helper process."""

import os
import subprocess
import sys
from typing import Any


def fresh_interpreter(module: str, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a module, with a pipe to its input. `multiprocessing` would import the user's script again.

    It finds the modules that this process finds, and none that merely lie in the working directory.
    """
    path = os.pathsep.join(filter(None, map(str, sys.path)))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
    return subprocess.Popen([sys.executable, "-m", module], stdin=subprocess.PIPE, env=environment, **options)
