"""Read the `hosts` setting: names, and files of them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher import text_files
from launcher.errors import Problems, SettingsError
from launcher.providers.hosts import HostsSettings
from launcher.remote.ssh.config import Destination
from launcher.settings.groups import Settings

MPI_SLOTS = re.compile(r"\s(max[-_])?slots\s*=\s*\d+", re.IGNORECASE)
MOST_KIB = 256
MOST_MISTAKES_SHOWN = 10


def listed_hosts(settings: Settings) -> list[Destination]:
    """Return the hosts in order. `ssh_user` and `ssh_port` fill in what an entry leaves out."""
    access = settings.access
    hosts = []
    problems = Problems()
    for item in settings.of(HostsSettings).hosts:
        for text, origin in _entries(item):
            # A bare number is a count from another tool's format, although it would resolve to an address.
            if (host := Destination.parse(text)) and not host.host.isdecimal():
                hosts.append(Destination(host.user or access.ssh_user, host.host, host.port or access.ssh_port))
            elif len(problems) < MOST_MISTAKES_SHOWN:
                advice = "Write [USER@]HOST[:PORT], with a comma or a new line between hosts."
                problems.append(SettingsError(f"{origin}: {text[:80]!r} is not a host. {advice}"))
    problems.raise_all()
    return hosts


def _entries(item: str) -> Iterator[tuple[str, str]]:
    """Yield each entry with its origin, for messages."""
    parts = [item] if os.path.isfile(item) else _split(item)  # noqa: PTH113
    for part in parts:
        path = Path(os.path.expanduser(part))  # noqa: PTH111
        if part.startswith("ssh://") or not ("/" in part or os.path.isfile(path)):  # noqa: PTH113
            yield part, "hosts"
            continue
        lines = enumerate(_read(path).splitlines(), 1)
        if not (found := [(text, f"{path}, line {number}") for number, line in lines for text in _split(line)]):
            raise SettingsError(f"The host file {path} names no host. Write one [USER@]HOST[:PORT] on each line.")
        yield from found


def _split(text: str) -> list[str]:
    bare = MPI_SLOTS.sub("", re.sub(r"#.*", "", text))
    return [part.strip() for part in re.split(r"[,\n]", bare) if part.strip()]


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_KIB * 1024 + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read the host file {path}: {error.strerror}.") from error
    if len(content) > MOST_KIB * 1024:
        raise SettingsError(f"{path} is larger than {MOST_KIB} KiB, the limit for a host file.")
    return text_files.decode(content)
