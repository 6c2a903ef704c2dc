"""vLLM's names, backed by Crosswind, for libraries and scripts that import vLLM themselves."""

import sys
from typing import Any

import crosswind
from crosswind.log import configure_logging, logger
from vllm import modules

__version__ = "0.30.0"
__all__ = [*modules.NAMES[""]]

globals().update(modules.NAMES[""])
sys.meta_path.append(modules.Finder())
configure_logging()
logger.info("The vllm package here is Crosswind %s, under the names of vLLM %s.", crosswind.__version__, __version__)


def __getattr__(name: str) -> Any:
    return modules.submodule("vllm", name)
