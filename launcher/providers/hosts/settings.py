"""The settings of the hosts provider."""

from dataclasses import dataclass

from launcher.settings.declaration import setting


@dataclass(frozen=True)
class HostsSettings:
    """Your own machines"""

    hosts: tuple[str, ...] = setting(
        (), "comma-separated [USER@]HOST[:PORT] or ssh_config aliases, or a file that lists them; repeatable"
    )
