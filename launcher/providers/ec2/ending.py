"""Terminate instances, and verify it."""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from launcher.core import Node
from launcher.errors import CloudError
from launcher.events import Listener, Phase
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, despite, error_code, explained
from launcher.waiting import poll

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client

NOT_FOUND = "InvalidInstanceID.NotFound"
ONE_INSTANCE_ERRORS = (NOT_FOUND, "OperationNotPermitted")
SHUTDOWN_SECONDS = 900
STILL_LISTED = timedelta(minutes=30)
"""EC2 denies that an instance exists when it is very new, and an hour after its end. One this young is the former."""


def terminate(client: "EC2Client", nodes: Sequence[Node], report: Listener) -> None:
    report(Phase("Terminating instances", 0, len(nodes)))
    problems: dict[str, str] = {}
    young = {node.id for node in nodes if datetime.now(timezone.utc) - node.launched < STILL_LISTED}
    patient_until = time.monotonic() + CONSISTENCY_SECONDS

    def request(ids: Sequence[str]) -> None:
        passing = [NOT_FOUND] if young.intersection(ids) and time.monotonic() < patient_until else []
        try:
            with explained("terminate"):
                despite(passing, lambda: client.terminate_instances(InstanceIds=ids))
        except CloudError as error:
            code = error_code(error.__cause__) if isinstance(error.__cause__, ClientError) else ""
            if code in ONE_INSTANCE_ERRORS and len(ids) > 1:  # It fails the call for the others too.
                for each in ids:
                    request([each])
            elif code != NOT_FOUND or young.intersection(ids):
                problems.update(dict.fromkeys(ids, str(error)))

    for batch in instances.batches([node.id for node in nodes]):
        request(batch)
    problems.update(_verify(client, [node.id for node in nodes if node.id not in problems], len(nodes), report))
    if problems:
        names = ", ".join(f"{node.id} ({node.name})" for node in nodes if node.id in problems)
        raise CloudError("\n".join([*dict.fromkeys(problems.values()), f"These may still be running: {names}"]))


def _verify(client: "EC2Client", ids: list[str], total: int, report: Listener) -> dict[str, str]:
    """The problem with each instance that is not seen to end."""
    left = ids

    def all_ended() -> bool:
        nonlocal left
        left = [node.id for node in instances.describe_ids(client, left).values() if node.state != "terminated"]
        report(Phase("Terminating instances", len(ids) - len(left), total))
        return not left

    try:
        with explained("confirm the termination"):
            poll(all_ended, SHUTDOWN_SECONDS, None, pause=3)
    except CloudError as error:
        return dict.fromkeys(left, str(error))
    return dict.fromkeys(left, f"EC2 has not finished terminating after {SHUTDOWN_SECONDS} s.")
