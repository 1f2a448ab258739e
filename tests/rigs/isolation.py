"""Keeps tests and trials off the network: moto invents routable addresses, and libraries probe for metadata."""

import ctypes
import ipaddress
import os
import shutil
import sys
from pathlib import Path

from launcher.payload.private_network import raise_loopback

CLONE_NEWNET, CLONE_NEWUSER = 0x40000000, 0x10000000
MARK = "RIG_ISOLATION"
RIG_ACCESS_KEY = "rig"
TEST_HOSTS = [ipaddress.ip_network("172.31.0.0/16"), ipaddress.ip_network("198.18.0.0/16")]
"""Addresses of the rig's hosts, which exist only inside its closed network."""


def isolate():
    """Move this thread and all that it starts into a network with no route out, as far as the system allows.

    Returns "namespaces" (root: each host can get a network of its own), "closed" (loopback only) or "open".
    """
    level = _unshare() if sys.platform == "linux" else "open"
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy") or name in ("SSH_AUTH_SOCK", "XDG_SESSION_ID"):
            del os.environ[name]
    os.environ.update(
        {MARK: level},
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        LAUNCHER_ADDRESS_SERVICE="http://127.0.0.1:9",
        KUBECONFIG=os.devnull,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )
    return level


def _unshare():
    unshare = ctypes.CDLL(None).unshare
    if unshare(CLONE_NEWNET) == 0:
        raise_loopback()
        return "namespaces" if os.getuid() == 0 and shutil.which("ip") else "closed"
    if os.environ.get(MARK) == "closed":
        return "closed"
    # Some systems grant a user namespace but no rights in it, and there is no way back. So a child tries first.
    if (child := os.fork()) == 0:
        try:
            _unshare_as_user(unshare)
            os._exit(0)
        finally:
            os._exit(1)
    return "closed" if os.waitpid(child, 0)[1] == 0 and _unshare_as_user(unshare, must=False) else "open"


def _unshare_as_user(unshare, must=True):
    uid, gid = os.getuid(), os.getgid()
    if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
        assert not must
        return False
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    raise_loopback()
    return True


class ForbiddenConnection(BaseException):
    """Not an Exception, so that no retry loop swallows it."""


def check_destination(host):
    if host in ("localhost", "", None):
        return
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise ForbiddenConnection(host) from None
    on_bridge = os.environ.get(MARK) == "namespaces" and any(address in network for network in TEST_HOSTS)
    if not (address.is_loopback or on_bridge):
        raise ForbiddenConnection(host)


def refuse_other_connections():
    """The second fence, and the only one where the system allows no namespace."""

    def audit(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            check_destination(arguments[1][0])
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            check_destination(arguments[0])

    sys.addaudithook(audit)
