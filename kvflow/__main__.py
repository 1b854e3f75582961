"""Entry point of `python -m kvflow`."""

import sys

from kvflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
