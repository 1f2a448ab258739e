"""The settings of the hosts provider."""

from dataclasses import dataclass

from launcher.settings.declaration import setting


@dataclass(frozen=True)
class HostsSettings:
    """Your own machines"""

    hosts: tuple[str, ...] = setting(
        (), "[USER@]HOST[:PORT] or ssh_config aliases, parted by commas, or a file of them; repeatable"
    )
