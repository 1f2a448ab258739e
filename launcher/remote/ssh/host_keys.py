"""Check a server's host key, against the launcher's own pins or the user's known_hosts."""

import os
import re
import shlex
from abc import ABC, abstractmethod
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import paramiko

from launcher import text_files
from launcher.errors import NodeError, SettingsError
from launcher.remote.ssh.config import Endpoint
from launcher.state.home import launcher_home, read_document, write_document


class HostKeyPolicy(paramiko.MissingHostKeyPolicy, ABC):
    """Decides on every host key before the login, because paramiko is given no keys of its own."""

    @abstractmethod
    def expected(self) -> list[paramiko.PKey]:
        """Return the trusted keys. A server has keys of several types, and is asked for one of these types."""

    @abstractmethod
    def check(self, key: paramiko.PKey) -> None:
        """Raise NodeError unless the key is to be trusted."""

    def before_login(self) -> None:
        """Learn which key to expect. It may take long, and raises NodeError if logging in is not safe."""

    def logged_in(self, transport: paramiko.Transport) -> None:
        """Raise NodeError if the server, which has just accepted our key, must be sent nothing more."""

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        self.check(key)


class Pin(HostKeyPolicy):
    """Trusts the key of the first login from then on."""

    def __init__(self, name: str, whose: str) -> None:
        self._name = name
        self._whose = whose
        self._unsaved: paramiko.PKey | None = None

    def expected(self) -> list[paramiko.PKey]:
        pin = _read_pin(self._name)
        key = self._unsaved or parse_public_key(pin.get("type", ""), pin.get("key", ""))
        return [key] if key else []

    def check(self, key: paramiko.PKey) -> None:
        if self.expected() not in ([], [key]):
            raise NodeError(
                f"The host key of {self._whose} has changed from the one first seen, at a login or on its console. "
                "Another machine may be answering.\n"
                f"If you changed it yourself, delete {_pin_path(self._name)}."
            )

    def logged_in(self, transport: paramiko.Transport) -> None:
        # Only now: a booting machine may still replace the keys that came with its image.
        if not self.expected():
            self.pin(transport.get_remote_server_key(), unchecked=True)

    def pin(self, key: paramiko.PKey, *, unchecked: bool = False) -> None:
        pin = {"type": key.get_name(), "key": key.get_base64(), "unchecked": unchecked}
        try:
            write_document(_pin_path(self._name), pin)
        except SettingsError:  # A full or read-only home must not keep anyone from their nodes.
            self._unsaved = key


class _KnownKey(NamedTuple):
    marker: str
    key: paramiko.PKey
    path: Path
    line: int


class KnownHosts(HostKeyPolicy):
    """Trusts the keys in known_hosts. paramiko's reader gives up at an odd line, and knows no patterns or markers."""

    def __init__(self, endpoint: Endpoint, whose: str) -> None:
        self._endpoint = endpoint
        self._whose = whose

    def expected(self) -> list[paramiko.PKey]:
        return [entry.key for entry in self._entries if not entry.marker]

    def check(self, key: paramiko.PKey) -> None:
        endpoint = self._endpoint
        subject = f"The host key of {self._whose} ({key.get_name()} {key.fingerprint})"
        for entry in self._entries:
            if entry.marker == "@revoked" and entry.key == key:
                raise NodeError(f"{subject} is revoked in {entry.path}, line {entry.line}. Give the machine a new one.")
        if key in self.expected():
            return
        if old := next((entry for entry in self._entries if not entry.marker), None):
            forget = shlex.join(["ssh-keygen", "-f", str(old.path), "-R", endpoint.known_as])
            raise NodeError(
                f"{subject} has changed from that in {old.path}, line {old.line}. Another machine may be answering.\n"
                f"If you know why, remove the old key and log in once: {forget} && {endpoint.ssh_command}"
            )
        path = endpoint.known_hosts[0]
        advice = "Log in once, and accept the key if its fingerprint is right"
        if str(path) in (os.devnull, "none"):
            advice = f"Give it a real UserKnownHostsFile in ~/.ssh/config. {advice}"
        command = endpoint.ssh_command
        if any(entry.marker == "@cert-authority" for entry in self._entries):
            advice = f"The launcher cannot check host certificates. {advice}"
            command = command.replace("ssh", "ssh -o HostKeyAlgorithms=-\\*cert\\*", 1)
        raise NodeError(f"{subject} is not in {path}.\n{advice}: {command}")

    @cached_property
    def _entries(self) -> list[_KnownKey]:
        entries = []
        for path in self._endpoint.known_hosts:
            with suppress(OSError):
                for number, line in enumerate(text_files.decode(path.read_bytes()).splitlines(), 1):
                    fields = re.match(r"\s*(?:(@\S+)\s+)?([^#\s]\S*)\s+(\S+)\s+(\S+)", line)
                    if fields and self._matches(fields[2]) and (key := parse_public_key(fields[3], fields[4])):
                        entries.append(_KnownKey(fields[1] or "", key, path, number))
        return entries

    def _matches(self, names: str) -> bool:
        name = self._endpoint.known_as
        if names.startswith("|1|"):
            with suppress(ValueError, AssertionError):  # A damaged salt.
                return paramiko.HostKeys.hash_host(name, names) == names
        # Only * and ? are special, and brackets belong to [host]:port.
        patterns = names.lower().replace("[", "[[]").split(",")
        matching = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
        return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def parse_public_key(kind: str, base64: str) -> paramiko.PKey | None:
    try:
        entry = paramiko.hostkeys.HostKeyEntry.from_line(f"node {kind} {base64}")
    except (paramiko.hostkeys.InvalidHostKey, paramiko.SSHException, ValueError):
        return None
    return entry.key if entry else None


def is_pinned_unchecked(node_id: str) -> bool:
    return bool(_read_pin(node_id).get("unchecked"))


def forget_host_key(node_id: str) -> None:
    with suppress(OSError):
        _pin_path(node_id).unlink()


def _pin_path(node_id: str) -> Path:
    # By node id, not by address: clouds hand addresses on to other machines.
    return launcher_home() / "host_keys" / f"{node_id}.json"


def _read_pin(node_id: str) -> dict[str, Any]:
    try:
        return read_document(_pin_path(node_id)) or {}
    except SettingsError:  # A damaged pin counts as none, so the next login is checked as a first one.
        return {}
