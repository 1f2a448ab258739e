"""Times `--command=true` from process start to exit, in turns with floor.py, and counts EC2 calls."""

import argparse
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import boto3
from bench import LAUNCHER, control, require_rig, show, timed


def measure(nodes: int, repeats: int) -> None:
    groups = boto3.client("ec2").describe_security_groups(GroupNames=[os.environ["SECURITY_GROUP"]])
    floor = (sys.executable, Path(__file__).with_name("floor.py"), nodes)
    seconds, calls = defaultdict(list), {}
    for repeat in range(repeats):
        control("reset")
        control("configure", policy=False)
        seconds["floor"].append(timed(*floor, FLOOR_GROUP=groups["SecurityGroups"][0]["GroupId"]))
        control("reset")
        for name in ("new run", "next job"):
            control("forget_the_past")
            seconds[name].append(
                timed(*LAUNCHER, f"--run=n{nodes}-{repeat}", f"--num_workers={nodes}", "--command=true")
            )
            calls[name] = Counter(call["Action"] for call in control("history")["calls"])
    show(f"{nodes} nodes, seconds", seconds, ["floor"])
    for name, counts in calls.items():
        print(f"  {name}: {counts.total()} calls, {counts['DescribeInstances']} of them DescribeInstances")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[12, 64, 256])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    require_rig()
    timed(*LAUNCHER, "--run=warm-up", "--command=true")
    show("--help, seconds", {"launcher": [timed(*LAUNCHER, "--help") for _ in range(11)]})
    for size in given.nodes:
        measure(size, given.repeats)
