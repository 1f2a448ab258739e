"""Times `--command=true` from process start to exit, in turns with floor.py and Flintrock, and counts EC2 calls."""

import argparse
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import boto3
from bench import LAUNCHER, control, require_rig, show, timed

GATEWAY = "198.18.0.1"
# Flintrock formats spare disks and installs Java. These keep it from doing either, which also saves it time.
FLINTROCK_STAND_INS = {
    "sudo": ":",
    "python": """echo '{"root": "/media/root", "ephemeral": []}'""",
    "java": """echo 'openjdk version "11.0.1"' >&2""",
}


def time_flintrock(program: str, nodes: int) -> float:
    subnet = boto3.client("ec2").describe_subnets()["Subnets"][0]
    with tempfile.TemporaryDirectory() as image:
        Path(image, "bin").mkdir()
        for name, text in FLINTROCK_STAND_INS.items():
            Path(image, "bin", name).write_text(f"#!/bin/sh\n{text}\n")
            Path(image, "bin", name).chmod(0o755)
        Path(image, ".bashrc").write_text("export PATH=~/bin:$PATH JAVA_HOME=~\n")
        control("configure", image=image, policy=False)
        access = [f"--ec2-identity-file={os.environ['SSH_KEY_PATH']}", "--ec2-user=ubuntu"]
        access += [f"--ec2-region={os.environ['AWS_DEFAULT_REGION']}", f"--ec2-vpc-id={subnet['VpcId']}"]
        options = [
            f"--num-slaves={nodes - 1}",
            *("--no-install-spark", "--no-install-hdfs", "--assume-yes", "--ec2-instance-type=g4dn.xlarge"),
            *(f"--ec2-ami={os.environ['AMI']}", f"--ec2-key-name={os.environ['KEY_NAME']}"),
            *(f"--ec2-subnet-id={subnet['SubnetId']}", f"--ec2-authorize-access-from={GATEWAY}"),
        ]
        launching = timed(program, "launch", "peer", *access, *options, HOME=image)
        return launching + timed(program, "run-command", "peer", "true", *access, HOME=image)


def measure(nodes: int, repeats: int, flintrock: str | None) -> None:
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
        if flintrock:
            control("reset")
            seconds["Flintrock"].append(time_flintrock(flintrock, nodes))
    show(f"{nodes} nodes, seconds", seconds, ["floor", "new run"] if flintrock else ["floor"])
    for name, counts in calls.items():
        print(f"  {name}: {counts.total()} calls, {counts['DescribeInstances']} of them DescribeInstances")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, nargs="*", default=[12, 64, 256])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--flintrock", help="its program, from an environment of its own; run at the first size only")
    given = parser.parse_args()
    require_rig()
    timed(*LAUNCHER, "--run=warm-up", "--command=true")
    show("--help, seconds", {"launcher": [timed(*LAUNCHER, "--help") for _ in range(11)]})
    for size in given.nodes:
        measure(size, given.repeats, given.flintrock if size == given.nodes[0] else None)
