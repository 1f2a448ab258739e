"""Gives the repository's top-level `ami/` and `patches/` import names under `launcher.bundled`.

A wheel holds the folders here (see setup.cfg). In a checkout they lie beside `launcher/`.
"""

from importlib.resources import files
from pathlib import Path

_here = Path(__file__).resolve().parent
if not (_here / "patches").is_dir():
    __path__.append(str(_here.parents[1]))


def ami_file(name: str) -> str:
    return files("launcher.bundled.ami").joinpath(name).read_text()
