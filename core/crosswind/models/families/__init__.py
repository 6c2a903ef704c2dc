"""The built-in families. They register through the same hook as a plugin's."""

from crosswind.backend import Family, hookimpl
from crosswind.models.families import (
    deepseek,
    deepseek_v32,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    idefics3,
    llama,
    minimax,
    mistral,
    muse_glimmer,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
)


@hookimpl
def crosswind_families() -> list[Family]:
    files = [deepseek, deepseek_v32, gemma, gemma4, glm, gpt2, gpt_oss, idefics3, llama, minimax, mistral]
    files += [muse_glimmer, phi3, qwen, qwen3_5, qwen4]
    return [family for file in files for family in file.FAMILIES]
