"""The limits of the idle switch in `ami/`, which each launch writes to its nodes."""

import math
import shlex
from datetime import datetime, timezone
from typing import NamedTuple

from launcher.bundled import ami_file
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell
from launcher.settings.groups import LimitSettings


class Limits(NamedTuple):
    """0 is no limit."""

    idle_seconds: int
    deadline: int

    @classmethod
    def of(cls, settings: LimitSettings, began: datetime) -> "Limits":
        deadline = began.timestamp() + settings.max_hours * 3600 if settings.max_hours else 0
        return cls(math.ceil(settings.idle_minutes * 60), math.ceil(deadline))

    def describe(self, ending: str) -> str:
        when = [f"after {self.idle_seconds / 60:g} idle minutes"] if self.idle_seconds else []
        if self.deadline:
            when.append(f"at {datetime.fromtimestamp(self.deadline, timezone.utc):%Y-%m-%d %H:%M} UTC at the latest")
        if not when:
            return "The nodes never power off by themselves."
        return f"The nodes {ending} {', and '.join(when)}."

    def write(self, shell: Shell) -> bool:
        """Returns whether a switch that was armed at boot runs there."""
        words = ["sh", "-c", ami_file("set_limits.sh"), "limits", node_folder(shell.node), *map(str, self)]
        return shell.check("set the idle limits", shlex.join(words)).strip() == b"armed"
