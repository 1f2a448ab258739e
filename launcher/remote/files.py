"""Move files to and from a node. A remote path is absolute, or starts at `~` or the node's home."""

import io
import shlex
import stat
import tarfile
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from launcher.remote.shell import Shell


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


@cache
def script(name: str) -> str:
    """One of the shell programs beside this module."""
    return files("launcher.remote").joinpath(name).read_text()


def put(shell: Shell, path: str, file: File) -> None:
    """Replace a file atomically."""
    _put(shell, path, file.content, file.mode, len(file.content), PurePosixPath(path).name)


def put_local_file(shell: Shell, path: str, source: Path) -> None:
    """Like `put`. If `path` is a folder or ends in a slash, the file goes into it."""
    details = source.stat()
    _put(shell, path, lambda: source.open("rb"), stat.S_IMODE(details.st_mode), details.st_size, source.name)


def unpack(shell: Shell, folder: str, archive: bytes | Callable[[], IO[bytes]]) -> None:
    """Add a tar archive's files to a folder."""
    shell.check(f"write into {folder}", _command("unpack", folder), archive)


def archive_of(contents: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def get(shell: Shell, folder: str, pattern: str) -> dict[str, File]:
    """The files under `folder` whose names match, by relative path. Empty if there is no such folder."""
    packed = shell.check(f"read {folder}", _command("pack", folder, pattern))
    if not packed:
        return {}
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {
            member.name.removeprefix("./"): File(content.read(), member.mode)
            for member in archive
            if (content := archive.extractfile(member))
        }


def _put(shell: Shell, path: str, source: bytes | Callable[[], IO[bytes]], mode: int, size: int, name: str) -> None:
    shell.check(f"write {path}", _command("put", path, f"{mode:o}", str(size), name), source)


def _command(*arguments: str) -> str:
    return shlex.join(["sh", "-c", script("files.sh"), "files", *arguments])
