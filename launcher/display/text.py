"""Plain text that is safe to print."""

import re
from collections.abc import Sequence

from launcher.state.lines import ESCAPE_SEQUENCE

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Remove control sequences: logs and tags are other people's text, and must not drive the terminal."""
    return CONTROL.sub("\ufffd", ESCAPE_SEQUENCE.sub("", text))


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shorten(text: str, width: int) -> str:
    """Return the text on one line of at most that width."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 0):.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172800 else f"{seconds / 86400:.1f} days"
