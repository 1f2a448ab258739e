"""Terminate instances, and verify it."""

import shlex
from collections.abc import Sequence

from launcher.concurrency import poll
from launcher.errors import CloudError, command_hint
from launcher.events import Listener, Phase
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, Aws, AwsError
from launcher.providers.ec2.owners import Owner
from launcher.types import Node

NOT_FOUND = "InvalidInstanceID.NotFound"
ONE_INSTANCE_ERRORS = (NOT_FOUND, "OperationNotPermitted", "UnauthorizedOperation")
SHUTDOWN_SECONDS = 900


def terminate(aws: Aws, nodes: Sequence[Node], report: Listener) -> tuple[set[str], CloudError | None]:
    """Return the ids of those that have ended, and an error that names the others. One failure stops no other."""
    report(Phase("Terminating instances", 0, len(nodes)))
    errors = _request_all(aws, nodes)
    problems = {node_id: str(error) for node_id, error in errors.items()}
    problems |= _verify(aws, [node.id for node in nodes if node.id not in errors], len(nodes), report)
    ended = {node.id for node in nodes} - problems.keys()
    if not problems:
        return ended, None
    causes = dict.fromkeys(problems.values())
    return ended, CloudError("\n".join([*causes, still_running([node for node in nodes if node.id in problems])]))


def still_running(nodes: Sequence[Node]) -> str:
    """Return a message that names the nodes, and gives two ways to end them."""
    region = f"--region={nodes[0].region}"
    ours = sorted({(node.run, str(Owner.of(node))) for node in nodes if node.run and node.owner})
    commands = [command_hint("terminate", f"--run={run}", f"--owner={owner}", region) for run, owner in ours]
    ids = [node.id for node in nodes]
    commands.append(shlex.join(["aws", "ec2", "terminate-instances", region, "--instance-ids", *ids]))
    names = ", ".join(f"{node.id} ({node.name})" for node in nodes)
    return f"These may still be running: {names}\nTo end them: " + "\nor: ".join(commands)


def _request_all(aws: Aws, nodes: Sequence[Node]) -> dict[str, AwsError]:
    """Ask EC2 to terminate the nodes, again for those that it does not know yet. Return its refusals by id."""
    errors: dict[str, AwsError] = {}
    recent = {node.id for node in nodes if instances.is_recent(node)}
    due = [node.id for node in nodes]

    def request(ids: Sequence[str]) -> None:
        try:
            aws.call("ec2:TerminateInstances", InstanceIds=ids)
        except AwsError as error:
            if error.code in ONE_INSTANCE_ERRORS and len(ids) > 1:  # It fails the call for the others too.
                request(ids[: len(ids) // 2])
                request(ids[len(ids) // 2 :])
            elif error.code != NOT_FOUND or ids[0] in recent:
                errors.update(dict.fromkeys(ids, error))

    def all_requested() -> bool:
        for node_id in due:
            errors.pop(node_id, None)
        for batch in instances.batches(due):
            request(batch)
        due[:] = [node_id for node_id, error in errors.items() if error.code == NOT_FOUND]
        return not due

    poll(all_requested, CONSISTENCY_SECONDS, None, pause=3)
    return errors


def _verify(aws: Aws, ids: list[str], total: int, report: Listener) -> dict[str, str]:
    """Return the problem with every instance that is not seen to end."""
    left = ids

    def all_ended() -> bool:
        nonlocal left
        left = [node.id for node in instances.describe_ids(aws, left).values() if node.state != "terminated"]
        report(Phase("Terminating instances", len(ids) - len(left), total))
        return not left

    try:
        poll(all_ended, SHUTDOWN_SECONDS, None, pause=3)
    except CloudError as error:
        return dict.fromkeys(left, f"Could not confirm the termination. {error}")
    return dict.fromkeys(left, f"EC2 has not finished terminating after {SHUTDOWN_SECONDS} s.")
