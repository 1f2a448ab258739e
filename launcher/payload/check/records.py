"""What the check prints: one line of JSON for each fact. workloads/check/log.py reads them."""

from __future__ import annotations

import json
import os

MARK = "launcher-check: "


def emit(kind: str, **fields: object) -> None:
    """Print a record in one write, because several threads and processes share the log."""
    os.write(1, f"{MARK}{json.dumps({'kind': kind, **fields})}\n".encode())


def describe_error(error: BaseException) -> str:
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = (text.strip() or type(error).__name__).splitlines()
    reason = text.partition("Last error:\n")[2].strip().splitlines()[:1]  # NCCL gives its reason last.
    return ": ".join(line[:300].rstrip(".") for line in [lines[0], *reason])
