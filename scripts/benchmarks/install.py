"""Times ami/setup.sh for GPUs in an empty home, from local wheels, with uv and with pip in turns.

To get the wheels, with the Python that /usr/bin/python3 is:
  pip download --dest=WHEELS --constraint=ami/constraints.txt 'tensorflow[and-cuda]' boto3 pillow uv==0.14.0
  pip download --dest=WHEELS --constraint=ami/constraints.txt --no-deps tf-keras
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from bench import show

from launcher.bundled import recipe_of
from launcher.providers.ec2.recipe import setup_script
from launcher.providers.ec2.settings import RecipeSettings


def set_up(script: str, wheels: Path) -> tuple[float, float]:
    """Return the seconds until the packages are installed, and until they have been imported and have trained."""
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "PATH": os.defpath, "AWS_EC2_METADATA_DISABLED": "true"}
        variables.update(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(wheels))
        os.sync()
        began = time.monotonic()
        words = ["bash", "-c", f"exec 2>&1\n{script}"]
        with subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, text=True) as process:
            log = [(line, time.monotonic() - began) for line in process.stdout or ()]
        if process.returncode or any("slower than uv" in line for line, _ in log):
            sys.exit("".join(line for line, _ in log))
        installed = next(seconds for line, seconds in log if line.startswith("== Checking out"))
        return installed, log[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("benchmarks", type=Path, help="a clone of tensorflow/benchmarks")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with_uv = setup_script(RecipeSettings(benchmarks_repo=str(given.benchmarks.resolve())), "nvidia")
    installed, ready = defaultdict(list), defaultdict(list)
    for _ in range(given.repeats):
        for name, script in [("uv", with_uv), ("pip", recipe_of(with_uv))]:
            first, last = set_up(script, given.wheels.resolve())
            print(f"{name}: installed after {first:.1f} s, ready after {last:.1f} s", flush=True)
            installed[name].append(first)
            ready[name].append(last)
    show("Seconds until the packages are installed", installed, against=["uv"])
    show("Seconds until the whole script has run", ready, against=["uv"])


if __name__ == "__main__":
    main()
