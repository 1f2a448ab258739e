"""Read the text in a user's file, which is UTF-8, or UTF-16 with a byte order mark."""

import webencodings


def decode(data: bytes, errors: str = "replace") -> str:
    return str(webencodings.decode(data, "utf-8", errors)[0])
