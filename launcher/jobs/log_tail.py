"""The steps in a task's log as it grows."""

import os

from launcher.jobs.follower import Follower
from launcher.state.lines import whole_lines
from launcher.workloads.logs import LogReader, Step

MOST_BYTES_READ = 64 * 1024


class LogTail:
    """Reads what a log has gained. Unlike the task's own reader, it also sees a bar's frames at once."""

    def __init__(self, follower: Follower, reader: LogReader) -> None:
        self.reader = reader
        self.size = 0
        self._path = follower.path
        self._unread = b""

    @property
    def last_line(self) -> str:
        return self._unread.decode(errors="replace") or "".join(self.reader.last_lines[-1:])

    def new_steps(self) -> list[Step]:
        with self._path.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - MOST_BYTES_READ, self.size))
            lines, self._unread = whole_lines(self._unread + log.read(MOST_BYTES_READ))
            self.size = log.tell()
        return self.reader.read_steps(lines) if lines else []
