"""Find the few parts of a flood of output that are worth reading."""

from collections.abc import Iterator
from functools import cache
from typing import Any

PIECE_BYTES = 256 * 1024


def pieces(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the bounds of pieces of whole lines, from `start` to `end`."""
    while start < end:
        stop = data.find(b"\n", start + PIECE_BYTES, end) + 1 or end
        yield start, stop
        start = stop


def contains_any(text: str, words: tuple[str, ...]) -> bool:
    letters = (word for word in words if len(word) == 1)  # They would slow the search for the others fivefold.
    return any(letter in text for letter in letters) or _searcher(words).isinstance_python(text)


@cache
def _searcher(words: tuple[str, ...]) -> Any:
    """Return pydantic's Rust regex, which looks for all words in one pass. Python needs a slower pass for each."""
    from pydantic_core import SchemaValidator  # Exported pods do not have it, and skim nothing.

    pattern = "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in word) for word in words if len(word) > 1)
    return SchemaValidator({"type": "str", "pattern": pattern})
