"""The supervisor's lease on one node. Only its holder starts or stops tasks there."""

import threading
from contextlib import closing, suppress

from launcher.concurrency import Interrupted
from launcher.errors import LauncherError, NodeError, RunBusy, command_hint
from launcher.remote.job_folder import JobFolder, Spared
from launcher.remote.shell import Stream, despite_drops, read_answer
from launcher.timers import call_later

RENEW_SECONDS = 10


class Lease:
    def __init__(self, folder: JobFolder, holder: str, programs: bytes = b"") -> None:
        """`programs` is a gzipped tar archive, which is unpacked into the job's folder as the lease is taken."""
        self.folder = folder
        self.holder = holder
        self.path = ""
        """The job folder's absolute path on the node, once the lease is taken."""
        self.error: LauncherError | None = None
        """Why the lease can no longer be used."""
        self.programs = programs
        self._released = threading.Event()
        self._stream: Stream | None = None
        self._stream_lock = threading.Lock()

    def take(self, spared: Spared) -> None:
        """Take the lease and end what an earlier job left, or raise RunBusy."""
        with self._stream_lock:
            self.path = despite_drops(lambda: self._open(spared, self.programs))
        call_later(RENEW_SECONDS, self._keep_renewing)

    def release(self) -> None:
        """Free the lease, and wait for the node to confirm it if the node is reachable."""
        self._released.set()
        if not self._stream_lock.acquire(timeout=2):
            return
        stream, self._stream = self._stream, None
        self._stream_lock.release()
        if stream:
            with suppress(LauncherError), closing(stream):
                stream.close_input()
                while stream.read():
                    pass

    def _open(self, spared: Spared, programs: bytes = b"") -> str:
        if self._released.is_set():
            raise Interrupted
        if self._stream:
            self._stream.close()
        self._stream = self.folder.open_lease(self.holder, spared, programs)
        answer, _, detail = self._read_answer(self._stream).partition(" ")
        if answer in ("supervised", "working"):
            run = str(self.folder.shell.node.run)
            how = "is supervising it" if answer == "supervised" else "has gone, but its tasks still run"
            raise RunBusy(
                f"Run {run} is busy with job {detail}, whose launcher {how}. Nothing was changed.\n"
                f"Pick another name with --run, wait for it with {command_hint('attach', run)}, "
                f"or end it: {command_hint('cancel', run)}"
            )
        self.folder.check_lease_state(answer)
        return detail

    def _read_answer(self, stream: Stream) -> str:
        if not (answer := read_answer(stream)):
            raise self.folder.shell.failed("hold the job's lease", *stream.wait())
        return answer.decode().rstrip("\n")

    def _keep_renewing(self) -> None:
        if self._released.is_set():
            return
        try:
            with self._stream_lock:
                self._renew()
            call_later(RENEW_SECONDS, self._keep_renewing)
        except LauncherError as error:
            self.error = error
        except Interrupted:
            pass

    def _renew(self) -> None:
        if not self._stream:
            return
        try:
            self._stream.write(b"\n")
            answer = self._read_answer(self._stream)
        except NodeError:
            try:
                despite_drops(lambda: self._open("nothing"), tries=None)
            except RunBusy:
                self.folder.check_lease_state("lost")
        else:
            self.folder.check_lease_state(answer)
