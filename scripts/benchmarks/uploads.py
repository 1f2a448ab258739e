"""Times new runs that upload a folder of random bytes over a slow uplink, and counts what leaves this computer."""

import argparse
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil
from bench import LAUNCHER, require_rig, show, timed

UPLINK = "br0"
"""All that this computer sends to the simulated nodes leaves here. What they send each other does not."""
FILES = 10


def bytes_sent() -> int:
    return psutil.net_io_counters(pernic=True)[UPLINK].bytes_sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--mbit", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    require_rig()
    limit = f"tbf rate {options.mbit}mbit burst 128k latency 100ms".split()
    subprocess.run(["tc", "qdisc", "replace", "dev", UPLINK, "root", *limit], check=True)
    seconds, megabytes = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            Path(folder, f"part-{number}").write_bytes(os.urandom(int(options.megabytes * 1e6 / FILES)))
        for nodes in options.nodes * options.repeats:
            before = bytes_sent()
            job = [f"--num_workers={nodes}", f"--upload={folder}", "--command=true"]
            seconds[f"{nodes}-node run"].append(timed(*LAUNCHER, *job))
            megabytes[f"{nodes}-node run"].append((bytes_sent() - before) / 1e6)
            timed(*LAUNCHER, "terminate", "--yes")
    first = [f"{options.nodes[0]}-node run"]
    show(f"Seconds for {options.megabytes:g} MB over {options.mbit} Mbit/s", seconds, first)
    show("MB that left this computer", megabytes, first)


if __name__ == "__main__":
    main()
