"""The state folder, and the one way that files in it are written and read."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError

FORMAT = 1


def launcher_home() -> Path:
    return Path(os.environ.get("LAUNCHER_HOME") or "~/.launcher").expanduser().absolute()


@contextmanager
def explained_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(
            f"Cannot write under {launcher_home()}: {error}.\n"
            "Make room or fix its permissions, or set LAUNCHER_HOME to another folder."
        ) from error


def write_once(path: Path, content: bytes) -> None:
    """Make a private file unless it exists. Of two writers at once, both end up with the first one's."""
    with explained_file_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft, suppress(FileExistsError):
            draft.write(content)
            draft.flush()
            os.link(draft.name, path)


def computer_id() -> str:
    """Tells this state folder from those of other computers."""
    path = launcher_home() / "computer.json"
    if not path.exists():
        write_once(path, json.dumps({"format": FORMAT, "id": secrets.token_hex(6)}).encode())
    return str((read_document(path) or {})["id"])


def write_document(path: Path, document: Mapping[str, Any]) -> None:
    """Write versioned JSON so that a reader sees all of it or none."""
    with explained_file_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as draft:
            json.dump({"format": FORMAT, **document}, draft, indent=2)
            draft.write("\n")
        Path(draft.name).replace(path)


def read_document(path: Path) -> dict[str, Any] | None:
    """The document at `path`, or None if there is none."""
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        check_format(document, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(f"Cannot read {path} ({error}). Restore or delete it.") from error
    return document


def check_format(document: Mapping[str, Any], what: str) -> None:
    if document["format"] > FORMAT:
        raise SettingsError(f"{what} was written by a newer launcher. Upgrade to read it.")
