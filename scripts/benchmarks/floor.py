"""The least that any launcher must do: start COUNT instances, connect, and run `true`. Usage: floor.py COUNT"""

import logging
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import boto3
import paramiko

PAUSE_SECONDS = 0.1


def run_true(address: str, key: paramiko.PKey) -> int:
    while True:
        try:
            link = socket.create_connection((address, 22), 10)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with paramiko.Transport(link) as transport:
                transport.connect(username="ubuntu", pkey=key)
                channel = transport.open_session()
                channel.exec_command("true")
                return channel.recv_exit_status()
        except (OSError, EOFError, paramiko.SSHException):
            time.sleep(PAUSE_SECONDS)


def main(count: int) -> None:
    ec2 = boto3.client("ec2")
    started = ec2.run_instances(
        ImageId=os.environ["AMI"],
        InstanceType="g4dn.xlarge",
        KeyName=os.environ["KEY_NAME"],
        SecurityGroupIds=[os.environ["FLOOR_GROUP"]],
        MinCount=count,
        MaxCount=count,
    )
    ids = [instance["InstanceId"] for instance in started["Instances"]]
    while True:
        instances = ec2.describe_instances(InstanceIds=ids)["Reservations"][0]["Instances"]
        if all(instance["State"]["Name"] == "running" for instance in instances):
            break
        time.sleep(PAUSE_SECONDS)
    key = paramiko.Ed25519Key.from_private_key_file(os.environ["SSH_KEY_PATH"])
    with ThreadPoolExecutor(count) as threads:
        sys.exit(max(threads.map(lambda instance: run_true(instance["PublicIpAddress"], key), instances)))


if __name__ == "__main__":
    logging.disable()
    main(int(sys.argv[1]))
