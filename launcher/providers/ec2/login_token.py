"""A random token in a new node's user data, which the node shows at the first login to prove that it is ours.

A man in the middle cannot fetch it: our key's signature is good for one SSH session, so he cannot pass our login on.
The node's tags have only its digest, with which any computer can check it.
"""

import hashlib
import re
import secrets

import paramiko

from launcher.types import Node

FOLDER = "/run/launcher-login-token"
"""Under /run, so that an image made of the node does not inherit it. The user data runs in every boot."""
ANSWER_SECONDS = 30
LONGEST_ANSWER = 64 * 1024


def new_token() -> str:
    return secrets.token_hex(32)


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def add_to_user_data(boothook: str, token: str) -> str:
    """The token comes first, because the rest may exit. Its file is named for the node: a request starts several."""
    kind, interpreter, rest = boothook.split("\n", 2)
    path = f'"{FOLDER}/${{INSTANCE_ID:-$(cat /var/lib/cloud/data/instance-id)}}"'
    return "\n".join([kind, interpreter, f"(umask 022 && mkdir -p {FOLDER} && echo {token} >{path})", rest])


def is_shown(transport: paramiko.Transport, node: Node) -> bool:
    """Whether the machine that we have logged in to has this node's token."""
    if not node.token_digest:
        return False
    with transport.open_session(timeout=ANSWER_SECONDS) as channel:
        channel.settimeout(ANSWER_SECONDS)
        channel.exec_command(f"cat {FOLDER}/{node.id}")
        answer = channel.makefile("rb").read(LONGEST_ANSWER).decode(errors="replace")
    # The user's shell start-up files may print something first.
    return node.token_digest in map(digest, re.findall(r"([0-9a-f]{64})\n", answer))
