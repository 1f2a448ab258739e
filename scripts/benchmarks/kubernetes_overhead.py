"""Times `--command=true` on the tests' cluster, in turns with `kubectl apply` and `kubectl wait` for a plain Job."""

import argparse
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

from bench import LAUNCHER, show, timed

IMAGE = "localhost/busybox:1"


def time_kubectl(pods: int) -> tuple[float, float]:
    """Until the Job is complete, and until it has gone too."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": IMAGE, "command": ["true"]}]}
    spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": {"spec": pod}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "plain"}, "spec": spec}
    kubectl = ("kubectl", f"--kubeconfig={os.environ['ADMIN_KUBECONFIG']}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        seconds = timed(*kubectl, "apply", f"--filename={folder}/job.json")
    seconds += timed(*kubectl, "wait", "--for=condition=complete", "job/plain")
    return seconds, seconds + timed(*kubectl, "delete", "--cascade=foreground", "job/plain")


def measure(pods: int, repeats: int) -> None:
    seconds = defaultdict(list)
    launch = (*LAUNCHER, f"--num_workers={pods}", "--command=true")
    for _ in range(repeats):
        for name, taken in zip(("apply, wait", "and delete"), time_kubectl(pods), strict=True):
            seconds[name].append(taken)
        seconds["launcher"].append(timed(*launch))
        seconds["next job"].append(timed(*launch))
        timed(*LAUNCHER, "terminate", "--run=default", "--yes")
        seconds["with --down"].append(timed(*launch, "--down"))
    show(f"{pods} pods, seconds", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pods", type=int, nargs="*", default=[1, 3])
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    if "ADMIN_KUBECONFIG" not in os.environ:
        parser.error("run it under `python -m tests.rigs.kubernetes`")
    for size in given.pods:
        measure(size, given.repeats)
