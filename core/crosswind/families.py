"""What a plugin needs in order to describe a family of models. Importing it is cheap. See docs/add-a-model.md."""

from crosswind.config_readers import read_bool, read_choice, read_float, read_int, read_names, read_section, require
from crosswind.models.families.llama import MODULES as LLAMA_MODULES
from crosswind.models.families.llama import describe as describe_llama
from crosswind.models.families.variations import with_attention, with_windows
from crosswind.models.rope import read_adjacent_rope, read_partial_rope, read_rope

__all__ = [
    "LLAMA_MODULES",
    "describe_llama",
    "read_adjacent_rope",
    "read_bool",
    "read_choice",
    "read_float",
    "read_int",
    "read_names",
    "read_partial_rope",
    "read_rope",
    "read_section",
    "require",
    "with_attention",
    "with_windows",
]
