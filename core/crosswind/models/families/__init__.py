"""The built-in families. They register through the same hook as a stranger's."""

from crosswind.backend import Family, hookimpl
from crosswind.models.families.llama import LLAMA
from crosswind.models.families.qwen import QWEN2, QWEN3


@hookimpl
def crosswind_families() -> list[Family]:
    return [LLAMA, QWEN2, QWEN3]
