"""Gives the repository's top-level `patches/` one import name, `launcher.bundled.patches`.

A wheel holds the folder here (see setup.cfg). In a checkout it lies beside `launcher/`.
"""

from pathlib import Path

_here = Path(__file__).resolve().parent
if not (_here / "patches").is_dir():
    __path__.append(str(_here.parents[1]))
