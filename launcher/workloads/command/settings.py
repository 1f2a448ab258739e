"""The settings of the command workload."""

from dataclasses import dataclass

from launcher.settings.declaration import setting


@dataclass(frozen=True)
class CommandSettings:
    """Your own command"""

    command: str | None = setting(None, "shell command to run on every node instead of a benchmark", common=True)
    metric: str | None = setting(None, "regular expression whose first group is the throughput in the output")
