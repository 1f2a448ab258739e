"""Read the text in a user's file, which is UTF-8, or UTF-16 with a byte order mark."""

from collections.abc import Iterable, Iterator

import webencodings


def decode(data: bytes, errors: str = "replace") -> str:
    return str(webencodings.decode(data, "utf-8", errors)[0])


def decode_chunks(chunks: Iterable[bytes]) -> Iterator[str]:
    """Decode a file that may not fit in memory."""
    yield from webencodings.iter_decode(chunks, "utf-8")[0]
