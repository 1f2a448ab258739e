"""A node's host key from its console output, which reaches us through AWS and not over the link in doubt."""

import re
from functools import partial

import paramiko

from launcher.providers.ec2.api import Aws
from launcher.remote.ssh.host_keys import parse_public_key
from launcher.types import Node

BLOCK = re.compile(r"BEGIN SSH HOST KEY KEYS(.*?)END SSH HOST KEY KEYS", re.DOTALL)
KEY = re.compile(r"(ssh-ed25519|ecdsa-sha2-nistp\d+|ssh-rsa) (AAAA[A-Za-z0-9+/=]+)")


def printed_host_key(aws: Aws, node: Node) -> paramiko.PKey | None:
    """The best of those that cloud-init printed last."""
    # Only Nitro instances have the latest output. The others answer with what was buffered.
    read = partial(aws.call, "ec2:GetConsoleOutput", retry_on=["InvalidInstanceID.NotFound"], InstanceId=node.id)
    answer = read(ignoring=["UnsupportedOperation"], Latest=True) or read()
    printed = [found for block in BLOCK.findall(answer.get("Output") or "")[-1:] for found in KEY.findall(block)]
    keys = (parse_public_key(*each) for each in sorted(printed, key=lambda each: each[0] != "ssh-ed25519"))
    return next(filter(None, keys), None)
