"""The launcher's peak memory and threads while it runs `--command=true` on a very large new run."""

import argparse
import json
import tempfile
import time
from contextlib import suppress

import psutil
from bench import LAUNCHER, control, peak_megabytes, require_rig


def measure(nodes: int) -> None:
    # A thousand idle switches would keep two cores busy by themselves.
    control("configure", policy=False, runs_user_data=False)
    words = [*LAUNCHER, "--run=scale", f"--num_workers={nodes}", "--command=true", "--idle_minutes=0", "--json"]
    began, memory, threads, cpu = time.monotonic(), 0.0, 0, 0.0
    with tempfile.TemporaryFile() as output:
        with psutil.Popen(words, stdout=output) as launcher:
            while launcher.status() != psutil.STATUS_ZOMBIE:
                with suppress(IndexError):  # It is exiting.
                    memory, threads = peak_megabytes(launcher), max(threads, launcher.num_threads())
                time.sleep(0.05)
            cpu = sum(launcher.cpu_times()[:2])
        output.seek(0)
        result = json.load(output)
    ended = sum(task["exit_code"] == 0 for task in result["tasks"])
    print(f"{nodes} nodes: {result['status']}, {ended} tasks exited with 0, in {time.monotonic() - began:.0f} s")
    print(f"  The launcher: peak {memory:.0f} MB, at most {threads} threads, {cpu:.0f} s of CPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="?", default=1000)
    count = parser.parse_args().nodes
    require_rig()
    measure(count)
