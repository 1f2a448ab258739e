"""Print a node's hardware as a Python dictionary: hardware.py [gpus]. Needs only Python 3.6.

Importing json would take longer than all the rest.
"""

import os
import sys


def field(path: str, prefix: str) -> str:
    """Return the rest of the file's first line that starts so, or nothing."""
    try:
        with open(path, errors="replace") as lines:
            return next((line[len(prefix) :].strip(": \t\n") for line in lines if line.startswith(prefix)), "")
    except OSError:
        return ""


if __name__ == "__main__":
    system, visible = os.uname(), ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    described = {
        "python": sys.executable,  # hardware.sh expects this first.
        "machine": field("/proc/sys/kernel/random/boot_id", "") or system.nodename,
        "kernel": f"{system.sysname} {system.release}",
        "cpu": field("/proc/cpuinfo", "model name") or system.machine,
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20,
        "visible_gpus": next((os.environ[name] for name in visible if name in os.environ), None),
        "gpu_order": os.environ.get("CUDA_DEVICE_ORDER"),
        "gpus": None,
        "gpu_names": None,
    }
    if "gpus" in sys.argv:
        sys.path.append(os.path.dirname(__file__))
        from sampler import describe_gpus  # type: ignore[import-not-found]

        described.update(describe_gpus())
    print(ascii(described))
