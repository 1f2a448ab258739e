"""Gives the repository's top-level `ami/` and `patches/` import names under `launcher.bundled`.

A wheel holds the folders here (see setup.cfg). In a checkout they lie beside `launcher/`.
"""

import re
from importlib.resources import files
from pathlib import Path

_here = Path(__file__).resolve().parent
if not (_here / "patches").is_dir():
    __path__.append(str(_here.parents[1]))


def ami_file(name: str) -> str:
    return files("launcher.bundled.ami").joinpath(name).read_text()


def recipe_of(script: str) -> str:
    """Return a setup script without the lines that it marks as making no difference to what it installs.

    This text identifies an image and a node's setup, so both stay in use when only such lines change.
    """
    return re.sub(r"(?ms)^ *# NOT IN THE RECIPE\b.*?^ *# END\n", "", script)
