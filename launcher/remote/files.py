"""Move files to and from a node. A remote path is absolute, or starts at `~` or the node's home."""

import hashlib
import io
import os
import posixpath
import re
import secrets
import shlex
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from launcher.remote.shell import CHUNK, Shell, despite_drops

FOLDER = "folder"
LINK = "link"
UNREADABLE = "unreadable"


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


class RemoteTarget(NamedTuple):
    folder: str
    """An absolute path without links."""
    name: str
    is_new: bool
    """Whether the folder had to be made."""


class PathState(NamedTuple):
    """What is at a path. `content` is a file's SHA-256, `link:TARGET`, FOLDER or UNREADABLE."""

    content: str
    is_executable: bool = False
    is_folder: bool = False
    """This is also true of a link to a folder."""

    @property
    def is_link(self) -> bool:
        return self.content.startswith(f"{LINK}:")


class ChangedPaths(NamedTuple):
    """The names are relative to the folder that the given path is in."""

    folders: list[str]
    files: list[str]


def sha256_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while data := file.read(CHUNK):
        digest.update(data)
    return digest.hexdigest()


@cache
def script(name: str) -> str:
    """Return one of the shell programs beside this module."""
    return files("launcher.remote").joinpath(name).read_text()


def put(shell: Shell, path: str, file: File) -> None:
    """Replace a file atomically."""
    command = _command("put", path, f"{file.mode:o}", str(len(file.content)), PurePosixPath(path).name)
    shell.check(f"write {path}", command, file.content)


def put_local_file(shell: Shell, path: str, source: Path) -> None:
    """Copy a file atomically. If `path` is a folder or ends in a slash, the file goes into it."""
    shell.check(f"write {path}", put_command(path, source), lambda: source.open("rb"))


def put_command(path: str, source: Path) -> str:
    """Return the command of `put_local_file`, whose input is the file."""
    details = source.stat()
    return _command("put", path, f"{stat.S_IMODE(details.st_mode):o}", str(details.st_size), source.name)


def unpack(shell: Shell, folder: str, archive: bytes | Callable[[], IO[bytes]]) -> None:
    """Add a tar archive's files to a folder."""
    shell.check(f"write into {folder}", unpack_command(folder), archive)


def unpack_command(folder: str) -> str:
    """Return the command of `unpack`, whose input is the archive."""
    return _command("unpack", folder)


def archive_of(contents: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def get(shell: Shell, folder: str, pattern: str) -> dict[str, File]:
    """Return the files under `folder` whose names match, by relative path. A missing folder has none."""
    packed = shell.check(f"read {folder}", _command("pack", folder, pattern))
    if not packed:
        return {}
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {
            member.name.removeprefix("./"): File(content.read(), member.mode)
            for member in archive
            if (content := archive.extractfile(member))
        }


def stat_paths(shell: Shell, folder: str, names: Iterable[str], *, follow_links: bool = False) -> dict[str, PathState]:
    """Return what the node has under each of these names. Those that do not exist are left out."""
    command = _command("stat", folder, "follow" if follow_links else "")
    records = os.fsdecode(shell.check(f"look into {folder}", command, _name_list(names))).split("\0")
    entries = {}
    sums = {}
    for kind, name, detail in zip(records[::3], records[1::3], records[2::3], strict=False):
        if kind == "sums":
            for is_escaped, sha256, listed in re.findall(r"(?m)^(\\?)([0-9a-f]{64})  (.*)$", detail):
                sums[_unescape(listed) if is_escaped else listed] = sha256
        else:
            content = {"l": f"{LINK}:{detail}", "d": FOLDER, "f": UNREADABLE}[kind[0]]
            entries[name] = PathState(content, is_executable=kind == "fx", is_folder=kind.endswith("d"))
    return {name[2:]: entry._replace(content=sums.get(name, entry.content)) for name, entry in entries.items()}


def locate(shell: Shell, path: str, name: str) -> RemoteTarget:
    """Make the folder into which `put_local_file` would write a file called `name`, and return where it goes.

    Without a name, `path` is the folder. The target then has a name only if something else is in the folder's way.
    """
    output = shell.check(f"write into {path}", _command("locate", path, name))
    folder, name, is_new = os.fsdecode(output).split("\0")[-3:]
    return RemoteTarget(folder, name, bool(is_new))


def add_suffix(shell: Shell, folder: str, names: Iterable[str], suffix: str) -> None:
    """Add a suffix to the names of these files or folders."""
    shell.check(f"rename files in {folder}", _command("rename", folder, suffix), _name_list(names))


def remove(shell: Shell, folder: str, names: Iterable[str]) -> None:
    shell.check(f"remove files from {folder}", _command("remove", folder), _name_list(names))


def changes(shell: Shell, path: str, since: str) -> ChangedPaths:
    """Return the folders that `path` matches, and the files there that changed after the file `since` was made.

    If there is no such file, all count as changed.
    """
    listed = os.fsdecode(shell.check(f"look into {path}", _command("changes", path, since))).split("\0")
    names = [name for name in listed if name.startswith("./") and ".." not in name.split("/")]
    folders = [posixpath.normpath(name) for name in names if name.endswith("/")]
    return ChangedPaths(folders, [posixpath.normpath(name) for name in names if not name.endswith("/")])


def fetch(shell: Shell, path: str, into: Path) -> None:
    """Copy the file or folder into a local folder, following links. The last part of `path` may have wildcards.

    Each file arrives whole or not at all. If some cannot be read whole, the others are copied before that is raised.
    """

    def receive() -> tuple[int, str]:
        packed.truncate(packed.seek(0))
        with closing(shell.stream(_command("fetch", path))) as stream:
            for data in iter(stream.read, b""):
                packed.write(data)
            return stream.wait()

    def recheck(names: list[str]) -> dict[str, PathState]:
        # When a file shrinks or a read fails, tar fills the gap with zeros and goes on.
        return stat_paths(shell, posixpath.dirname(path), names, follow_links=True)

    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=into) as packed:
        exit_code, stderr = despite_drops(receive)
        try:
            if packed.tell():
                _extract(packed, into, recheck if exit_code else None)
        except tarfile.TarError as error:
            raise shell.failed(f"read {path}", exit_code, stderr or f"the transfer was cut short ({error}).") from error
    if exit_code:
        raise shell.failed(f"read {path}", exit_code, stderr)


def _extract(packed: IO[bytes], into: Path, recheck: Callable[[list[str]], Mapping[str, PathState]] | None) -> None:
    """Write the archive's whole files. Given `recheck`, write only those that match what it finds on the node."""
    packed.seek(0)
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        members = {}
        with suppress(tarfile.ReadError):  # The check for the end mark reports it.
            for member in archive:
                name = PurePosixPath(member.name)
                # A node chooses these names, so it gets no links and no way out of the folder.
                if (member.isfile() or member.islnk()) and not (name.is_absolute() or ".." in name.parts):
                    members[str(name)] = member
        on_node = recheck(list(members)) if recheck else None
        for relative, member in members.items():
            content = archive.extractfile(member)
            assert content
            if on_node is None or (relative in on_node and on_node[relative].content == sha256_of(content)):
                content.seek(0)
                _write_whole(content, member, into / relative)
        packed.seek(archive.offset)
        if packed.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the archive has no end mark")


def _write_whole(content: IO[bytes], member: tarfile.TarInfo, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".launcher.{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as copy:
            shutil.copyfileobj(content, copy, CHUNK)
        draft.chmod(member.mode & 0o755 | 0o600)
        os.utime(draft, (member.mtime, member.mtime))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _name_list(names: Iterable[str]) -> bytes:
    return b"".join(b"./%s\0" % os.fsencode(name) for name in names)


def _unescape(name: str) -> str:
    """Undo what sha256sum does to a name that has a backslash or a line break."""
    return re.sub(r"\\(.)", lambda match: {"n": "\n", "r": "\r"}.get(match[1], match[1]), name)


def _command(*arguments: str) -> str:
    return shlex.join(["sh", "-c", script("files.sh"), "files", *arguments])
