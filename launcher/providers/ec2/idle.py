"""The idle switch in `ami/`: armed by the user data, and given new limits by each launch."""

import math
import shlex
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from launcher.core import plural
from launcher.errors import command_hint
from launcher.events import Alert, Listener
from launcher.providers.ec2.recipe import bundled_script
from launcher.remote.job_folder import node_folder
from launcher.remote.shell import Shell
from launcher.settings.groups import LimitSettings
from launcher.waiting import Interrupt, in_parallel


class Limits(NamedTuple):
    """0 is no limit."""

    idle_seconds: int
    deadline: int

    @classmethod
    def of(cls, settings: LimitSettings, began: datetime) -> "Limits":
        deadline = began.timestamp() + settings.max_hours * 3600 if settings.max_hours else 0
        return cls(math.ceil(settings.idle_minutes * 60), math.ceil(deadline))

    def describe(self, *, spot: bool) -> str:
        when = [f"after {self.idle_seconds / 60:g} idle minutes"] if self.idle_seconds else []
        if self.deadline:
            when.append(f"at {datetime.fromtimestamp(self.deadline, timezone.utc):%Y-%m-%d %H:%M} UTC at the latest")
        if not when:
            return "The nodes never power off by themselves."
        return f"The nodes {'terminate' if spot else 'stop'} {', and '.join(when)}."


def user_data(limits: Limits, login: str) -> str:
    variables = {"switch": bundled_script("idle_switch.sh"), "login": login, **limits._asdict()}
    assignments = (f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    return "\n".join(["#cloud-boothook", "#!/bin/sh", *assignments, bundled_script("arm_idle_switch.sh")])


def rewrite_limits(shells: Sequence[Shell], limits: Limits, report: Listener, interrupt: Interrupt) -> None:
    def is_armed(shell: Shell) -> bool:
        command = shlex.join(
            ["sh", "-c", bundled_script("set_limits.sh"), "limits", node_folder(shell.node), *map(str, limits)]
        )
        return shell.check("set the idle limits", command).strip() == b"armed"

    armed = in_parallel(is_armed, shells, impatient=interrupt)
    unarmed = [shell.node for shell, answer in zip(shells, armed, strict=True) if not answer]
    if unarmed and any(limits):
        text = (
            f"WARNING: THE IDLE SWITCH IS NOT ARMED on {plural(len(unarmed), 'node')}, such as {unarmed[0].name}. "
            "The image does not run user data, or the node was launched without the switch.\n"
            "--idle_minutes and --max_hours will NOT power them off. They bill until you end them: "
            f"{command_hint('terminate', f'--run={unarmed[0].run}')}"
        )
        report(Alert(text))
