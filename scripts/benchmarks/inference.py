"""`infer --url` in turns with perf_analyzer, on one server and a generated network. Then its memory for many images."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
from bench import LAUNCHER, show, timed
from PIL import Image

MODEL, SECONDS = "net", 8


def ours(*words: object) -> list[str]:
    return [*LAUNCHER, "infer", f"--models={MODEL}", "--json", "--quiet", *map(str, words)]


def compare(
    program: str, folder: Path, address: str, protocol: str, batch: int, concurrency: int, repeats: int
) -> None:
    rates = defaultdict(list)
    for _ in range(repeats):
        options = ["-m", MODEL, "-u", address, "-i", protocol, "-b", batch, "--concurrency-range", concurrency]
        # Three windows, however much they differ.
        timed(program, *options, "-p", SECONDS * 1000 // 3, "-s", 999, "-f", folder / "theirs.csv")
        (row,) = csv.DictReader((folder / "theirs.csv").read_text().splitlines())
        rates["perf_analyzer"].append(float(row["Inferences/Second"]))
        words = ours(
            f"--url={address}", f"--protocol={protocol}", f"--batch_sizes={batch}", f"--concurrency={concurrency}"
        )
        rates["launcher"].append(json.loads(subprocess.check_output(words))["images_per_sec"])
    show(f"{protocol}, batch {batch}, concurrency {concurrency}, images/sec", rates, ["perf_analyzer"])


def measure_memory(folder: Path, address: str, count: int) -> None:
    (images := folder / "images").mkdir()
    Image.new("RGB", (32, 32), "red").save(folder / "one.jpg")
    for number in range(count):
        (images / f"{number}.jpg").write_bytes((folder / "one.jpg").read_bytes())
    peak = 0
    words = ours(f"--url={address}", "--batch_sizes=16", "--passes=1", images)
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            for other in psutil.process_iter(["cmdline", "memory_info"]):
                if any(
                    word.startswith(str(folder)) and word.endswith("run_infer.py")
                    for word in other.info["cmdline"] or []
                ):
                    peak = max(peak, other.info["memory_info"].rss)
            psutil.wait_procs([psutil.Process(process.pid)], timeout=0.3)
        (found,) = json.loads(process.communicate()[0])["measurements"]
    print(f"{found['images']} images sent, {found['server_images']} counted; the client's peak was {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perf_analyzer", help="its program")
    parser.add_argument("--images", type=int, help="how many to measure the memory with")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[2]))
    import_module("tests.rigs.isolation").isolate()
    rig: Any = import_module("tests.rigs.triton")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAUNCHER_HOME"] = f"{scratch}/home"
        rig.add_network(
            Path(scratch, "models"), MODEL, batch=16, side=224, widths=(64, 256, 512) if given.perf_analyzer else (4,)
        )
        with rig.running(Path(scratch, "models")) as (http, grpc):
            for case in [(http, "http", 1, 1), (http, "http", 8, 2), (grpc, "grpc", 1, 1), (grpc, "grpc", 8, 2)]:
                if given.perf_analyzer:
                    compare(given.perf_analyzer, Path(scratch), *case, given.repeats)
            if given.images:
                measure_memory(Path(scratch), http, given.images)
