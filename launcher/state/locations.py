"""Where each run was launched, so that later commands need only its name.

One name can have nodes in several places at once, on a laptop and in two regions, say.
Each place has a file of its own, so a new launch never hides an earlier one.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import DamagedFile, Problems, SettingsError
from launcher.settings.load import stored_values
from launcher.state.home import launcher_home, read_document, write_document

IDENTITY = ("provider", "region", "profile", "owner", "context", "namespace")
ALWAYS_HASHED = 4
"""The later ones count only where they are set, so that the files of earlier releases keep their names."""


def save_location(run: str, settings: Mapping[str, Any]) -> None:
    write_document(_path(run, settings), {"settings": settings})


def forget_location(run: str, settings: Mapping[str, Any]) -> None:
    with suppress(OSError):  # One that stays only makes later commands look there too.
        _path(run, settings).unlink(missing_ok=True)


def saved_locations(run: str | None, unreadable: Problems | None = None) -> list[dict[str, Any]]:
    """Return the settings that reach each place of `run`, or of every run. Add what is damaged to `unreadable`."""
    places, problems = [], Problems() if unreadable is None else unreadable
    for path in sorted(launcher_home().glob(f"runs/{run or '*'}/place-*.json")):
        with problems.noted():
            if document := read_document(path):
                places.append(_parse(path, document))
    return places


def _parse(path: Path, document: Mapping[str, Any]) -> dict[str, Any]:
    try:
        place = stored_values(document["settings"], "where the run was launched")
        return {**place, "provider": place["provider"]}
    except (KeyError, AttributeError, SettingsError) as error:
        raise DamagedFile.at(path, error) from error


def _path(run: str, settings: Mapping[str, Any]) -> Path:
    values = [settings.get(name) for name in IDENTITY]
    digest = hashlib.sha256(repr([*values[:ALWAYS_HASHED], *filter(None, values[ALWAYS_HASHED:])]).encode()).hexdigest()
    return launcher_home() / "runs" / run / f"place-{digest[:8]}.json"
