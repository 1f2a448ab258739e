#!/usr/bin/env python3
"""The same as `python -m launcher terminate`, under the name of the 2017 script."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from launcher.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["terminate", *sys.argv[1:]]))
