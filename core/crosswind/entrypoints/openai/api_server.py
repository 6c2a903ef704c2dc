"""`python -m crosswind.entrypoints.openai.api_server --model MODEL` is vLLM's other spelling of `crosswind serve`."""

import sys

from crosswind.entrypoints.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
