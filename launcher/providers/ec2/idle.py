"""The idle switch in `ami/` on EC2: armed by the user data, and given new limits by each launch."""

import shlex
from collections.abc import Sequence

from launcher.bundled import ami_file
from launcher.concurrency import in_parallel
from launcher.errors import command_hint
from launcher.events import Alert, Listener
from launcher.providers.ec2 import groups, instances
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.instances import Instance
from launcher.providers.idle import IdleLimits, IdleSwitch
from launcher.remote.shell import Shell
from launcher.types import Node, plural

SWITCH_FOLDER = "/run/launcher-idle-switch"


def user_data(limits: IdleLimits, login: str) -> str:
    variables = {"switch": ami_file("idle_switch.sh"), "login": login, **limits._asdict()}
    assignments = (f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    return "\n".join(["#cloud-boothook", "#!/bin/sh", *assignments, ami_file("arm_idle_switch.sh")])


def set_limits(aws: Aws, switch: IdleSwitch, shells: Sequence[Shell], spare: Sequence[Node], report: Listener) -> None:
    """Write the limits to the nodes, and tag the deadline so that a later launch can read it from stopped ones too."""
    switch.read_deadlines([shell for shell in shells if Instance.of(shell.node).deadline is None], aws.interrupt)
    armed = in_parallel(switch.write, shells, fail_fast=aws.interrupt)
    unarmed = [shell.node for shell, answer in zip(shells, armed, strict=True) if not answer]
    if unarmed and (switch.limits.idle_seconds or switch.limits.deadline):
        text = (
            f"WARNING: THE IDLE SWITCH IS NOT ARMED on {plural(len(unarmed), 'node')}, such as {unarmed[0].name}. "
            "The image does not run user data, or the node was launched without the switch.\n"
            "--idle_minutes and --max_hours will NOT power them off. They bill until you end them: "
            f"{command_hint('terminate', f'--run={unarmed[0].run}')}"
        )
        report(Alert(text))
    nodes = [*spare, *(shell.node for shell in shells)]
    if outdated := {node.id for node in nodes if Instance.of(node).deadline != switch.limits.deadline}:
        groups.set_tags(aws, list(outdated), {instances.DEADLINE: str(switch.limits.deadline)})
