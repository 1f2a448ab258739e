"""Raises loopback in the network namespace that it runs in, and keeps that alive until its input closes."""

import fcntl
import socket
import struct
import sys

SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


def raise_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    raise_loopback()
    print("up", flush=True)
    sys.stdin.read()
