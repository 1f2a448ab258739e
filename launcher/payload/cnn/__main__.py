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
            tune_for_cpu()
        _import_tensorflow()  # Only now, so that a wrong flag is reported at once.
        if flags.job_name == "ps":
            from .exchange import serve

            serve(flags)
        else:
            from .worker import work

            work(flags)
    except UserError as error:
        sys.exit(f"FATAL {error.label}: {' '.join(str(error).split())}")  # The launcher quotes one line.


def tune_for_cpu() -> None:
    """Choose TensorFlow's faster kernels and allocator, before it is imported. The user's own variables win."""
    with suppress(OSError):  # By default only CPUs with special instructions for neural networks get oneDNN.
        if "avx2" in Path("/proc/cpuinfo").read_text():
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Keep the memory of tensors for the next step. malloc returns it to the kernel, which must then map and clear it.
    os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    memory_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(memory_mib))  # Or it would stop at 64 GB.


def _import_tensorflow() -> None:
    """Import it and freeze its objects, which the garbage collector would otherwise walk during timed steps."""
    gc.disable()
    import_module("tensorflow")
    gc.freeze()
    gc.enable()
