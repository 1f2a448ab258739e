"""The idle switch in `ami/`: armed by the user data, and given new limits by each launch."""

import shlex
from collections.abc import Sequence

from launcher.bundled import ami_file
from launcher.core import plural
from launcher.errors import command_hint
from launcher.events import Alert, Listener
from launcher.providers.idle import Limits
from launcher.remote.shell import Shell
from launcher.waiting import Interrupt, in_parallel


def user_data(limits: Limits, login: str) -> str:
    variables = {"switch": ami_file("idle_switch.sh"), "login": login, **limits._asdict()}
    assignments = (f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    return "\n".join(["#cloud-boothook", "#!/bin/sh", *assignments, ami_file("arm_idle_switch.sh")])


def rewrite_limits(shells: Sequence[Shell], limits: Limits, report: Listener, interrupt: Interrupt) -> None:
    armed = in_parallel(limits.write, shells, impatient=interrupt)
    unarmed = [shell.node for shell, answer in zip(shells, armed, strict=True) if not answer]
    if unarmed and any(limits):
        text = (
            f"WARNING: THE IDLE SWITCH IS NOT ARMED on {plural(len(unarmed), 'node')}, such as {unarmed[0].name}. "
            "The image does not run user data, or the node was launched without the switch.\n"
            "--idle_minutes and --max_hours will NOT power them off. They bill until you end them: "
            f"{command_hint('terminate', f'--run={unarmed[0].run}')}"
        )
        report(Alert(text))
