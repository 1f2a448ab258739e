"""Times `launcher report --json` on made-up logs of 20 KB. Usage: reports.py [COUNT...]"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NOISE = "2024-01-01 00:00:00.000000: I tensorflow/core/common_runtime/gpu/gpu_device.cc:1000] Adding a visible device\n"
OOM = "tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating tensor\n"


def log_text(number: int) -> str:
    """One in twenty has failed."""
    gpus, rate = number % 8 + 1, 100 + number % 97
    banner = (
        f"TensorFlow:  2.15\nModel:       model{number % 101}\nMode:        training\nBatch size:  {64 * gpus} global\n"
        f"             64 per device\nDevices:     {['/gpu:0'] * gpus}\n==========\nRunning warm up\n"
    )
    steps = "".join(f"{step}\timages/sec: {rate}.0 +/- 0.1 (jitter = 0.3)\t7.900\n" for step in range(10, 110, 10))
    return NOISE * 180 + banner + (f"{steps}total images/sec: {rate}.00\n" if number % 20 else OOM)


def measure(count: int) -> str:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        for number in range(count):
            Path(folder, f"{number}.log").write_text(log_text(number))
        began = time.monotonic()
        process = subprocess.Popen([sys.executable, "-m", "launcher", "report", folder, "--json"], stdout=output)
        usage, seconds = os.wait4(process.pid, 0)[2], time.monotonic() - began
        output.seek(0)
        rows = len(json.load(output))
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{rows} of {count} logs: {seconds:.1f} s, {megabytes:.0f} MB"


if __name__ == "__main__":
    for count in sys.argv[1:] or ("4000", "40000"):
        print(measure(int(count)), flush=True)
