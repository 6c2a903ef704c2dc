"""The built-in families. They register through the same hook as a plugin's."""

from crosswind.backend import Family, hookimpl
from crosswind.models.families.gemma import GEMMA2, GEMMA3, GEMMA3_TEXT
from crosswind.models.families.glm import CHATGLM, GLM
from crosswind.models.families.gpt2 import GPT2
from crosswind.models.families.llama import LLAMA
from crosswind.models.families.mistral import MISTRAL, MIXTRAL
from crosswind.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE


@hookimpl
def crosswind_families() -> list[Family]:
    return [CHATGLM, GEMMA2, GEMMA3, GEMMA3_TEXT, GLM, GPT2, LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE]
