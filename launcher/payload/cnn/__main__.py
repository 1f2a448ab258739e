"""One task of the benchmark."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from .errors import UserError
from .flags import parse_flags


def main() -> None:
    try:
        flags = parse_flags(sys.argv[1:])
        if flags.device == "cpu":
            _prefer_onednn()
        _import_tensorflow()  # Only now, so that a wrong flag is reported at once.
        if flags.job_name == "ps":
            from .exchange import serve

            serve(flags)
        else:
            from .worker import work

            work(flags)
    except UserError as error:
        sys.exit(f"FATAL {error.label}: {' '.join(str(error).split())}")  # The launcher quotes one line.


def _prefer_onednn() -> None:
    """Turn oneDNN on for early CPUs with AVX-512, where it is off by default but doubles the rate."""
    with suppress(OSError):
        if "avx512f" in Path("/proc/cpuinfo").read_text():
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def _import_tensorflow() -> None:
    """Import it and freeze its objects, which the garbage collector would otherwise walk during timed steps."""
    gc.disable()
    import_module("tensorflow")
    gc.freeze()
    gc.enable()
