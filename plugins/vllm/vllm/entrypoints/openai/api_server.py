"""`python -m vllm.entrypoints.openai.api_server`. It is a file because `python -m` runs only files."""

import runpy

if __name__ == "__main__":
    runpy.run_module("crosswind.entrypoints.openai.api_server", run_name="__main__")
