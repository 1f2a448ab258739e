"""Whether a host key is the right one: by the launcher's own pins, or by the user's known_hosts."""

import os
import re
import shlex
from abc import ABC, abstractmethod
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import paramiko

from launcher.errors import NodeError, SettingsError
from launcher.remote import keys
from launcher.remote.ssh_config import Endpoint


class HostKeyPolicy(paramiko.MissingHostKeyPolicy, ABC):
    """paramiko is given no keys, so it asks about every one, before it logs in."""

    @abstractmethod
    def expected(self) -> list[paramiko.PKey]:
        """A server has keys of several types, and is asked for one of these."""

    @abstractmethod
    def check(self, key: paramiko.PKey) -> None:
        """Raise NodeError unless the key is to be trusted."""

    def before_login(self) -> None:
        """Learn which key to expect. It may take long, and raises NodeError if logging in is not safe."""

    def logged_in(self, transport: paramiko.Transport) -> None:
        """The server has accepted our key, and has been sent nothing else. Raise NodeError if it must not be."""

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        self.check(key)


class Pin(HostKeyPolicy):
    """Trusts the key of the first login from then on."""

    def __init__(self, name: str, whose: str) -> None:
        self._name = name
        self._whose = whose
        self._unsaved: paramiko.PKey | None = None

    def expected(self) -> list[paramiko.PKey]:
        return [key] if (key := self._unsaved or keys.pinned_host_key(self._name)) else []

    def check(self, key: paramiko.PKey) -> None:
        if self.expected() not in ([], [key]):
            raise NodeError(
                f"The host key of {self._whose} has changed from the one first seen, at a login or on its console. "
                "Another machine may be answering.\n"
                f"If you changed it yourself, delete {keys.host_key_path(self._name)}."
            )

    def logged_in(self, transport: paramiko.Transport) -> None:
        # Only now: a booting machine may still replace the keys that came with its image.
        if not self.expected():
            self.pin(transport.get_remote_server_key(), unchecked=True)

    def pin(self, key: paramiko.PKey, *, unchecked: bool = False) -> None:
        try:
            keys.pin_host_key(self._name, key, unchecked=unchecked)
        except SettingsError:  # A full or read-only home must not keep anyone from their nodes.
            self._unsaved = key


class _Entry(NamedTuple):
    marker: str
    key: paramiko.PKey
    path: Path
    line: int


class KnownHosts(HostKeyPolicy):
    """Only reads the files. paramiko's reader gives up at an odd line, and knows no patterns or markers."""

    def __init__(self, endpoint: Endpoint, whose: str) -> None:
        self._endpoint = endpoint
        self._whose = whose

    def expected(self) -> list[paramiko.PKey]:
        return [entry.key for entry in self._entries if not entry.marker]

    def check(self, key: paramiko.PKey) -> None:
        endpoint, subject = self._endpoint, f"The host key of {self._whose} ({key.get_name()} {key.fingerprint})"
        for entry in self._entries:
            if entry.marker == "@revoked" and entry.key == key:
                raise NodeError(f"{subject} is revoked in {entry.path}, line {entry.line}. Give the machine a new one.")
        if key in self.expected():
            return
        if old := next((each for each in self._entries if not each.marker), None):
            forget = shlex.join(["ssh-keygen", "-f", str(old.path), "-R", endpoint.known_as])
            raise NodeError(
                f"{subject} has changed from that in {old.path}, line {old.line}. "
                "Another machine may be answering.\n"
                f"If you know why, remove the old key and log in once: {forget} && {endpoint.ssh_command}"
            )
        path, advice = endpoint.known_hosts[0], "Log in once, and accept the key if its fingerprint is right"
        if str(path) in (os.devnull, "none"):
            advice = f"Give it a real UserKnownHostsFile in ~/.ssh/config. {advice}"
        command = endpoint.ssh_command
        if any(entry.marker == "@cert-authority" for entry in self._entries):
            advice = f"The launcher cannot check host certificates. {advice}"
            command = command.replace("ssh", "ssh -o HostKeyAlgorithms=-\\*cert\\*", 1)
        raise NodeError(f"{subject} is not in {path}.\n{advice}: {command}")

    @cached_property
    def _entries(self) -> list[_Entry]:
        entries = []
        for path in self._endpoint.known_hosts:
            with suppress(OSError):
                for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
                    fields = re.match(r"\s*(?:(@\S+)\s+)?([^#\s]\S*)\s+(\S+)\s+(\S+)", line)
                    if fields and self._is_meant(fields[2]) and (key := keys.parse_public_key(fields[3], fields[4])):
                        entries.append(_Entry(fields[1] or "", key, path, number))
        return entries

    def _is_meant(self, names: str) -> bool:
        name = self._endpoint.known_as
        if names.startswith("|1|"):
            with suppress(ValueError, AssertionError):  # A damaged salt.
                return paramiko.HostKeys.hash_host(name, names) == names
        # Only * and ? are special, and brackets belong to [host]:port.
        patterns = names.lower().replace("[", "[[]").split(",")
        matching = [each for each in patterns if fnmatchcase(name, each.removeprefix("!"))]
        return bool(matching) and not any(each.startswith("!") for each in matching)
