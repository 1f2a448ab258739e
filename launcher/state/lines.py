"""Cut a log's bytes into lines, and a line into the frames of a progress bar. It needs only the standard library."""

import re

LONGEST_LINE = 64 * 1024
WHOLE_ENDING = 1024
"""A result may follow a long progress bar on the same line, and half a number must never be read."""
CUT_WINDOW = 2048
CUT_POINTS = [
    re.compile(rb"(?s).+(?=\r)"),
    re.compile(rb"(?s)(.*\d)?\D{64,67}(?![\x80-\xbf])(?=\D{64})"),
    re.compile(rb"(?s).+\s(?=\D)"),
    re.compile(rb"(?s).+[^\w.,+-](?![\x80-\xbf])"),
]
"""Where in that window to cut a longer line, best first: between frames, far from any number, or not inside one."""
ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|\(B)")
REDRAW = re.compile(r"\x1b\[(2K|\d*G)|\x08+")
"""These do the job of a carriage return. Keras moves back with backspaces."""
CURSOR_UP = "\x1b[A"
"""tqdm ends each frame of an inner bar with this, and begins the next on a new line."""


class LineSplitter:
    """Cuts a byte stream at newlines, and a longer line into pieces of at most LONGEST_LINE."""

    def __init__(self) -> None:
        self._unfinished = b""

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    @property
    def bar(self) -> str:
        """The line that has no end yet, if it is a progress bar that is being redrawn."""
        text = self._unfinished[-4 * WHOLE_ENDING :].decode(errors="replace")
        return last_frame(text) if is_redrawn(text) else ""

    def feed(self, data: bytes) -> list[str]:
        lines = (self._unfinished + data).split(b"\n")
        if max(map(len, lines)) > LONGEST_LINE:
            lines = [piece for line in lines for piece in _pieces(line)]
        self._unfinished = lines.pop()
        return [line.decode(errors="replace").rstrip("\r") for line in lines]

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._unfinished else []


def whole_lines(data: bytes) -> tuple[list[str], bytes]:
    """Return the lines and frames that are complete, and the start of the next."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    return plain_text(data[:end].decode(errors="replace")).split("\n")[:-1], data[end:][-LONGEST_LINE:]


def plain_text(text: str) -> str:
    """Return the text without colours and cursor movements, and with each frame of a bar on a line of its own."""
    if "\x1b" in text or "\x08" in text:
        text = ESCAPE_SEQUENCE.sub("", REDRAW.sub("\r", text))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_redrawn(line: str) -> bool:
    return "\r" in line or bool(REDRAW.search(line))


def last_frame(line: str) -> str:
    """Return what a terminal would show of the line in the end."""
    frames = plain_text(line).split("\n")
    return next((frame for frame in reversed(frames) if frame.strip()), "")


def _pieces(line: bytes) -> list[bytes]:
    pieces, start = [], 0
    while len(line) - start > LONGEST_LINE + WHOLE_ENDING:
        limit = start + LONGEST_LINE
        matches = (point.match(line, limit - CUT_WINDOW, limit) for point in CUT_POINTS)
        end = next((found.end() for found in matches if found), limit)
        pieces.append(line[start:end])
        start = end
    return [*pieces, line[start:]]
