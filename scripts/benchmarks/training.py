"""The bundled benchmark against tf_cnn_benchmarks, in turns and with their defaults, on this computer's CPU."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict

from bench import LAUNCHER, show

MODELS = {
    "resnet20": ["--batch_size=32", "--num_warmup_batches=5", "--num_batches=30"],
    "resnet50": ["--batch_size=4", "--num_warmup_batches=2", "--num_batches=10"],
}
LAYOUTS = {"alone": (0, 1), "1+1": (1, 1), "2+2": (2, 2)}
UPSTREAM = "tf_cnn_benchmarks"


def rate(model: str, layout: str, *flags: str) -> float:
    ps, workers = LAYOUTS[layout]
    cluster = ["--provider=local", f"--num_ps={ps}", f"--num_workers={workers}"]
    with tempfile.TemporaryDirectory() as home:
        words = [*LAUNCHER, *cluster, *MODELS[model], "--down", "--json", *flags]
        env = {**os.environ, "LAUNCHER_HOME": home, "NO_GCE_CHECK": "true"}
        done = subprocess.run(words, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(json.loads(done.stdout)["images_per_sec"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both, such as --batch_size=32.")
    parser.add_argument("checkout", help="of tensorflow/benchmarks, which the launcher patches; it needs tf-keras")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["alone", "1+1"], help="ps + workers")
    parser.add_argument("--repeats", type=int, default=3)
    given, flags = parser.parse_known_args()
    for name in given.models:
        upstream = [f"--benchmarks_dir={given.checkout}", f"--model={name}"]
        if name == "resnet20":
            upstream.append("--data_name=cifar10")
        rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for layout in given.layouts * given.repeats:
            rates[layout][UPSTREAM].append(rate(name, layout, *upstream, *flags))
            rates[layout]["cnn"].append(rate(name, layout, "--workload=cnn", f"--model={name}", *flags))
        for layout, samples in rates.items():
            show(f"{name}, {layout}, images/sec", samples, [UPSTREAM])
