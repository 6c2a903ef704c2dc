"""The names of ModelSlim's files. The engine looks for them, and may not import the code that reads tensors."""

import re

METHOD = "ascend"
SCHEMES = ("W8A8", "W8A8_DYNAMIC", "W8A16", "W4A8_DYNAMIC")
DESCRIPTION_FILE = "quant_model_description.json"
OLDER_DESCRIPTION_FILES = tuple(f"quant_model_description_{scheme.lower()}.json" for scheme in SCHEMES)
DESCRIPTION = re.compile(r"quant_model_description(_\w+)?\.json")
WEIGHTS = re.compile(r"quant_model_weights?(_\w+)?(\.safetensors|(\.safetensors)?\.index\.json)")
"""The only file of weights, or the index of the shards."""
