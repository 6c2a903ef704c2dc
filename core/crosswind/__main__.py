"""`python -m crosswind` is the `crosswind` command."""

import sys

from crosswind.entrypoints.cli import main

if __name__ == "__main__":
    sys.exit(main())
