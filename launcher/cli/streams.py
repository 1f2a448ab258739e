"""Make the standard streams safe to use, however the launcher was started."""

import io
import os
import sys
from typing import TextIO


def prepare_streams() -> None:
    """Open each closed stream on /dev/null, and make the others escape what their encoding lacks."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # The next socket or file would get this number, and with it our output.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def discard(stream: TextIO) -> None:
    """Send all further output to /dev/null, so that Python does not complain about the stream as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
