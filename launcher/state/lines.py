"""Cut a log's bytes into lines, in bounded memory. Exported pods carry this, so it needs only the standard library."""

LONGEST_LINE = 64 * 1024
WHOLE_ENDING = 1024
"""A result may follow a long progress bar on the same line, and half a number must never be read."""


class LineSplitter:
    """Cuts a byte stream at newlines, and a longer line into pieces of LONGEST_LINE."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[str]:
        lines = (self._unfinished + data).split(b"\n")
        if max(map(len, lines)) > LONGEST_LINE:
            lines = [piece for line in lines for piece in _pieces(line)]
        self._unfinished = lines.pop()
        return [line.decode(errors="replace").rstrip("\r") for line in lines]

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._unfinished else []


def _pieces(line: bytes) -> list[bytes]:
    *starts, last = range(0, max(len(line) - WHOLE_ENDING, 1), LONGEST_LINE)
    return [line[start : start + LONGEST_LINE] for start in starts] + [line[last:]]
