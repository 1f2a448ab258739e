"""Bring py-spy to the nodes that lack it. It is one program without dependencies, which each node keeps."""

import gzip
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

from launcher.concurrency import Interrupt, Once
from launcher.errors import NodeError
from launcher.remote.job_folder import JobFolder, node_folder
from launcher.state.home import explained_file_errors, launcher_home

FALLBACK_VERSION = "0.4.1"
MOST_NODES_SENT_TO = 8
"""A larger cluster first tries its own package index, to spare this computer's uplink 3 MB for each node."""
UPLOADS_AT_ONCE = 4
PIECE = 64 * 1024
PIP_SECONDS = 60
RECEIVE = 'gzip -d >"$0.$$" && chmod 755 "$0.$$" && exec mv -f "$0.$$" "$0"; rm -f "$0.$$"; exit 1'


class PySpySupply:
    """Serves the nodes of one attempt, each only once. Setting `interrupt` ends the uploads."""

    def __init__(self, attempt: int, node_count: int, interrupt: Interrupt) -> None:
        self._attempt = attempt
        self._is_large = node_count > MOST_NODES_SENT_TO
        self._interrupt = interrupt
        self._once = Once()
        self._locks: dict[JobFolder, threading.Lock] = {}
        self._uplink = threading.Semaphore(UPLOADS_AT_ONCE)

    def bring(self, folder: JobFolder) -> None:
        """Return once the node has py-spy, or raise a LauncherError that says why it cannot."""
        with self._locks.setdefault(folder, threading.Lock()):
            found = folder.dump_stacks("find", self._attempt)
            machine = found["machine"]
            if not found["has_py_spy"] and (self._is_large or not _installed_program(machine)):
                found = folder.dump_stacks("find", self._attempt, _version())
            if not found["has_py_spy"]:
                self._send(folder, self._once(machine, lambda: _packed_program(machine)))

    def _send(self, folder: JobFolder, packed: bytes) -> None:
        command = shlex.join(["sh", "-c", RECEIVE, f"{node_folder(folder.shell.node)}/py-spy"])
        with self._uplink:
            self._interrupt.check()
            with closing(folder.shell.stream(command)) as stream:
                for start in range(0, len(packed), PIECE):
                    self._interrupt.check()
                    stream.write(packed[start : start + PIECE])
                stream.close_input()
                stream.read()
                exit_code, stderr = stream.wait()
        if exit_code:
            raise folder.shell.failed("store py-spy", exit_code, stderr)


def _version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("py-spy")
    return FALLBACK_VERSION


def _installed_program(machine: str) -> Path | None:
    """Return this computer's own py-spy, if it runs on a Linux node with that CPU."""
    if (platform.system(), platform.machine()) == ("Linux", machine):
        with suppress(metadata.PackageNotFoundError):
            paths = (Path(str(file.locate())) for file in metadata.files("py-spy") or () if file.name == "py-spy")
            return next(filter(Path.is_file, paths), None)
    return None


def _packed_program(machine: str) -> bytes:
    with explained_file_errors():
        return gzip.compress((_installed_program(machine) or _downloaded_program(machine)).read_bytes(), 6)


def _downloaded_program(machine: str) -> Path:
    """Return the build for another system, which pip fetches once."""
    path = launcher_home() / "tools" / f"py-spy-{_version()}-{Path(machine).name}"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as target:
        options = [f"--platform=manylinux2014_{machine}", "--only-binary=:all:", "--no-deps", f"--target={target}"]
        command = [sys.executable, "-m", "pip", "install", "--retries=1", *options, f"py-spy=={_version()}"]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PIP_SECONDS, check=True)
        except subprocess.SubprocessError as error:
            raise NodeError(
                f"pip could fetch py-spy for Linux on {machine} neither on the node nor on this computer. "
                "Put py-spy on the node's PATH"
            ) from error
        return Path(target, "bin", "py-spy").replace(path)
