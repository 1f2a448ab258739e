"""One task of the benchmark."""

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from .errors import Refusal
from .flags import parse_flags


def main() -> None:
    try:
        flags = parse_flags(sys.argv[1:])
        if flags.device == "cpu":
            _prefer_onednn()
        _import_tensorflow()  # Only now, so that a wrong flag is reported at once.
        if flags.job_name == "ps":
            from .parameter_servers import serve

            serve(flags)
        else:
            from .worker import work

            work(flags)
    except Refusal as error:
        sys.exit(f"FATAL {error.label}: {' '.join(str(error).split())}")  # The launcher quotes one line.


def _prefer_onednn() -> None:
    """TensorFlow leaves it off on the first CPUs with AVX-512, where it more than doubles the rate."""
    with suppress(OSError):
        if "avx512f" in Path("/proc/cpuinfo").read_text():
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def _import_tensorflow() -> None:
    """The garbage collector would walk through its objects again and again: as they load, in timed steps, at exit."""
    gc.disable()
    import_module("tensorflow")
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    main()
