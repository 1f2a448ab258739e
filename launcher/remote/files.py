"""Move files to and from a node. A remote path is absolute, or starts at `~` or the node's home."""

import io
import os
import re
import shlex
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from launcher.remote.shell import Shell, despite_drops


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


class Checksum(NamedTuple):
    sha256: str
    is_executable: bool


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


def checksums(shell: Shell, folder: str, names: Iterable[str]) -> dict[str, Checksum]:
    """Of those that are plain files. One whose name has a line break or a backslash is never listed."""
    return _read_checksums(shell.check(f"look into {folder}", _command("sums", folder), _name_list(names)))


def checksum(shell: Shell, path: str, name: str) -> Checksum | None:
    """Of the file that `put_local_file` would replace with one of that name."""
    return next(iter(_read_checksums(shell.check(f"look at {path}", _command("sums", path, name))).values()), None)


def remove(shell: Shell, folder: str, names: Iterable[str]) -> None:
    shell.check(f"remove files from {folder}", _command("remove", folder), _name_list(names))


def fetch(shell: Shell, path: str, into: Path) -> None:
    """Copy the file or folder into a local folder, following links. The last part of `path` may have wildcards.

    If some of it cannot be read, the rest is copied before that is raised.
    """

    def receive() -> tuple[int, str]:
        packed.truncate(packed.seek(0))
        with closing(shell.stream(_command("fetch", path))) as stream:
            for data in iter(stream.read, b""):
                packed.write(data)
            return stream.wait()

    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=into) as packed:
        exit_code, stderr = despite_drops(receive)
        try:
            if packed.tell():
                _extract(packed, into)
        except tarfile.TarError as error:
            exit_code, stderr = exit_code or 1, stderr or str(error)
    if exit_code:
        raise shell.failed(f"read {path}", exit_code, stderr)


def _extract(packed: IO[bytes], into: Path) -> None:
    """A node chooses these names, so it gets no links and no way out of the folder."""
    packed.seek(0)
    with tarfile.open(fileobj=packed) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if not (name.is_absolute() or ".." in name.parts) and (content := archive.extractfile(member)):
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                with (into / name).open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                (into / name).chmod(member.mode & 0o755 | 0o600)
                os.utime(into / name, (member.mtime, member.mtime))


def _name_list(names: Iterable[str]) -> bytes:
    return b"".join(b"./%s\0" % os.fsencode(name) for name in names)


def _read_checksums(output: bytes) -> dict[str, Checksum]:
    rows = re.findall(r"(?m)^(x|[0-9a-f]{64})  \./(.*)$", os.fsdecode(output))
    executable = {name for mark, name in rows if mark == "x"}
    return {name: Checksum(mark, name in executable) for mark, name in rows if mark != "x"}


def _put(shell: Shell, path: str, source: bytes | Callable[[], IO[bytes]], mode: int, size: int, name: str) -> None:
    shell.check(f"write {path}", _command("put", path, f"{mode:o}", str(size), name), source)


def _command(*arguments: str) -> str:
    return shlex.join(["sh", "-c", script("files.sh"), "files", *arguments])
