"""Writes docs/options.md from `EngineConfig`. Run `python -m tests.support.options_page` after changing an option."""

from dataclasses import MISSING
from pathlib import Path
from typing import Literal, get_args, get_origin

from crosswind.config import EngineConfig
from crosswind.entrypoints.flags import declared_options

PAGE = Path(__file__).parents[2] / "docs" / "options.md"
LAYOUT = """\
<!-- Written from core/crosswind/config.py by `python -m tests.support.options_page`. -->
# Engine options

```sh
crosswind serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4K --no-enable-prefix-caching
```

Each option is a flag, an argument of `LLM` and `AsyncLLM`, and a key in a `--config FILE.yaml`. In Python, the example
is `LLM(model, max_model_len=4096, enable_prefix_caching=False)`. The command line overrides the file.

A backend may add its own options, which `--help` lists. A misspelled option is an error.

| Option | Values | Default | Meaning |
|---|---|---|---|
{options}

## vLLM's other options

An option that only tunes vLLM is ignored, with a warning. An option for a missing feature is refused, unless its value
leaves that feature off. The same rule applies to each key of vllm-ascend's `additional_config`, where unknown keys are
refused too. [`vllm_options.py`](../core/crosswind/vllm_options.py) has the lists.
"""


def render():
    rows = []
    for option, kind in declared_options(EngineConfig):
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        values = ", ".join(f"`{choice}`" for choice in choices) or kind.__name__
        if (at_least := option.metadata["at_least"]) is not None:
            values += f" ≥ {at_least}"
        default = {MISSING: "required", None: "unset"}.get(option.default, f"`{option.default}`")
        rows.append(f"| `{option.name}` | {values} | {default} | {option.metadata['help']} |")
    return LAYOUT.format(options="\n".join(rows))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
