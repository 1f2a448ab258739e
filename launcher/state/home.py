"""The state folder, and the one way that files in it are written and read."""

import fcntl
import json
import os
import secrets
import socket
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from launcher.errors import DamagedFile, SettingsError
from launcher.types import short_digest

FORMAT = 1
OWN_ENTRIES = {"runs", "sweeps", "keys", "host_keys", "hosts", "local", "computer.json"}
OTHERS_ACCESS = stat.S_IRWXG | stat.S_IRWXO


def launcher_home() -> Path:
    """Return the state folder. If it exists, what the launcher keeps there is closed to other users."""
    home = Path(os.environ.get("LAUNCHER_HOME") or "~/.launcher").expanduser().absolute()
    with suppress(OSError):  # It may be missing or read-only.
        if home.stat().st_mode & OTHERS_ACCESS:
            names = {path.name for path in home.iterdir() if not path.name.startswith(".")}
            # Closing a folder such as /tmp would lock other users out of their own files.
            is_shared = names - OWN_ENTRIES or home.stat().st_mode & stat.S_ISVTX
            for path in [home / name for name in names & OWN_ENTRIES] if is_shared else [home]:
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~OTHERS_ACCESS)
    return home


def _make_folder(folder: Path) -> None:
    """Make a folder and its parents. Under the state folder, no other user can enter them."""
    home = launcher_home()
    if folder.is_relative_to(home):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.joinpath(*folder.relative_to(home).parts[:1]).mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def explained_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SettingsError(
            f"Cannot write under {launcher_home()}: {error}.\n"
            "Make room or fix its permissions, or set LAUNCHER_HOME to another folder."
        ) from error


def try_lock(path: Path) -> IO[bytes] | None:
    """Lock a file until it is closed or this process ends, and return it. Return None if another holds the lock."""
    with explained_file_errors():
        _make_folder(path.parent)
        file = path.open("ab", buffering=0)
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
    file.close()
    return None


def write_once(path: Path, content: bytes) -> None:
    """Make a private file unless it exists. Of two writers at once, both end up with the first one's."""
    with explained_file_errors():
        _make_folder(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft, suppress(FileExistsError):
            draft.write(content)
            draft.flush()
            os.link(draft.name, path)


def computer_id() -> str:
    """Return the id that tells this state folder from those of other computers. It never fails."""
    path = launcher_home() / "computer.json"
    with suppress(SettingsError, OSError, KeyError):
        if not path.exists():
            write_once(path, json.dumps({"format": FORMAT, "id": secrets.token_hex(6)}).encode())
        return str((read_document(path) or {})["id"])
    return short_digest(repr([socket.gethostname(), str(path)]), 12)


def write_document(path: Path, document: Mapping[str, Any]) -> None:
    """Write versioned JSON so that a reader sees all of it or none."""
    with explained_file_errors():
        _make_folder(path.parent)
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
        try:
            with os.fdopen(descriptor, "w") as draft:
                draft.write(json.dumps({"format": FORMAT, **document}, indent=2) + "\n")
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)


def read_document(path: Path) -> dict[str, Any] | None:
    """Return the document at `path`, or None if there is none. Raise DamagedFile if it cannot be read."""
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        check_format(document, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile.at(path, error) from error
    return document


def check_format(document: Mapping[str, Any], what: str) -> None:
    if document["format"] > FORMAT:
        raise SettingsError(f"{what} was written by a newer launcher. Upgrade to read it.")
