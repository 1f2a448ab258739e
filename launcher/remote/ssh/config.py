"""Look a host up in the user's ~/.ssh/config, with paramiko's reader.

`ssh -G` cannot serve: it prints a list of known_hosts files without quotes, and the ssh program may be missing.
"""

import getpass
import glob
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import paramiko

from launcher import text_files
from launcher.errors import SettingsError

DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s:]+)@)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<name>\w[\w.+-]*))(?::(?P<port>[0-9]{1,5}))?"
)
DEEPEST_INCLUDE = 16
KNOWN_HOSTS = {
    "userknownhostsfile": "~/.ssh/known_hosts ~/.ssh/known_hosts2",
    "globalknownhostsfile": "/etc/ssh/ssh_known_hosts",
}


class Destination(NamedTuple):
    """[USER@]HOST[:PORT], in which HOST may be an alias. An empty user and port 0 are left to ssh_config."""

    user: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Destination | None":
        parts = DESTINATION.fullmatch(text)
        if not parts or not 0 < int(parts["port"] or 22) < 65536:
            return None
        return cls(parts["user"] or "", parts["ipv6"] or parts["name"], int(parts["port"] or 0))

    def __str__(self) -> str:
        text = f"[{self.host}]" if ":" in self.host else self.host
        if self.user:
            text = f"{self.user}@{text}"
        return f"{text}:{self.port}" if self.port else text


Hops = tuple[Destination, ...]
"""The jump hosts on the way to a host, in order."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """A destination with all that ssh_config adds to it."""

    given: Destination
    address: str
    port: int
    user: str
    key_files: tuple[Path, ...]
    known_hosts: tuple[Path, ...]
    known_as: str
    """Its name in those files."""
    hops: Hops
    needs_proxy_command: bool

    @property
    def ssh_command(self) -> str:
        """The command with which the user can log in by hand."""
        user, host, port = self.given
        words = ["ssh"]
        if self.hops:
            words += ["-J", ",".join(map(str, self.hops))]
        if port:
            words += ["-p", str(port)]
        return shlex.join([*words, f"{user}@{host}" if user else host])


def resolve(given: Destination, hops: Hops, *, lenient: bool = False) -> Endpoint:
    options = _options(given.host, lenient)
    address = options["hostname"]
    port_text = str(given.port or options.get("port", 22))
    if not (port_text.isdecimal() and 0 < (port := int(port_text)) < 65536):
        raise SettingsError(f"~/.ssh/config gives {given.host} the port {port_text}, which cannot be.")
    user = given.user or options.get("user") or getpass.getuser()
    tokens = {"d": str(Path.home()), "h": address, "n": given.host, "p": port_text, "r": user, "%": "%"}
    tokens["k"] = options.get("hostkeyalias", given.host)
    return Endpoint(
        given=given,
        address=address,
        port=port,
        user=user,
        key_files=tuple(Path(path).expanduser() for path in options.get("identityfile", [])),
        known_hosts=tuple(
            Path(re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), path)).expanduser()
            for name, default in KNOWN_HOSTS.items()
            for path in shlex.split(options.get(name, default))
        ),
        known_as=(options.get("hostkeyalias") or (address if port == 22 else f"[{address}]:{port}")).lower(),
        hops=hops,
        needs_proxy_command=bool(options.get("proxycommand")) and not hops,
    )


def find_hops(host: str, jump_host: str | None, *, lenient: bool = False) -> Hops:
    """Return `jump_host` or else the host's ProxyJump, after the jump hosts that lead to the first of those."""
    hops: list[Destination] = []
    jump = jump_host or _options(host, lenient).get("proxyjump")
    while jump and jump.lower() != "none":
        earlier = [hop for text in jump.split(",") if (hop := Destination.parse(text.strip()))]
        if len(earlier) <= jump.count(","):
            raise SettingsError(f"The jump host {jump!r} must have the form [USER@]HOST[:PORT].")
        if {hop.host for hop in hops} & {hop.host for hop in earlier}:  # As under `Host *`, which matches it too.
            break
        hops[:0] = earlier
        jump = _options(hops[0].host, lenient).get("proxyjump")
    return tuple(hops)


def _options(host: str, lenient: bool) -> paramiko.SSHConfigDict:
    """Return the options for a host. If `lenient`, a file that cannot be read counts as empty."""
    path = Path.home() / ".ssh/config"
    try:
        return paramiko.SSHConfig.from_text("\n".join(_lines(path, host, "Host *", 0))).lookup(host)
    except (OSError, ValueError, KeyError, RuntimeError, paramiko.SSHException) as error:
        if lenient:
            return paramiko.SSHConfig().lookup(host)
        raise SettingsError(f"Cannot read {path}, or a file that it includes: {error}.") from error


def _lines(path: Path, host: str, section: str, depth: int) -> Iterator[str]:
    """Yield a file's lines for paramiko, which knows neither Include nor comments after values."""
    if depth > DEEPEST_INCLUDE:
        raise ValueError(f"{path} includes itself")
    if not path.is_file():
        return
    for raw in text_files.decode(path.read_bytes()).splitlines():
        line = re.sub(r"(^|\s)#.*", "", raw).strip()
        keyword, value = [*re.split(r"[\s=]+", line, maxsplit=1), ""][:2]
        if keyword.lower() in ("host", "match"):
            section = line
        if keyword.lower() == "userknownhostsfile":  # paramiko would take the outer quotes off a list.
            yield f"{keyword} {shlex.join(shlex.split(value))}"
        elif keyword.lower() != "include":
            yield line
        elif "applies" in paramiko.SSHConfig.from_text(f"{section}\napplies yes").lookup(host):
            for pattern in shlex.split(value):
                for name in sorted(glob.glob(str(Path.home() / ".ssh" / Path(pattern).expanduser()))):  # noqa: PTH207
                    yield from _lines(Path(name), host, section, depth + 1)
                    yield section
