"""The run's own security group, which lets its nodes reach each other. The user's group is never changed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from launcher.errors import CloudError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, despite, error_code
from launcher.providers.ec2.instances import exactly, tags_of
from launcher.settings.groups import RunSettings
from launcher.waiting import poll

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client


def ensure_group(client: "EC2Client", run: RunSettings, vpc: str, key_name: str) -> str:
    """The group's id. Safe to repeat, and completes a group that a killed launch left half made."""
    # Group names ignore case and run names do not; the digest also tells owners apart.
    name = f"launcher-{run.run}-{hashlib.sha256(repr([run.owner, run.run]).encode()).hexdigest()[:8]}"
    ids: list[str] = []

    def find() -> bool:
        answer = client.describe_security_groups(Filters=[exactly("group-name", name), exactly("vpc-id", vpc)])
        ids.extend(group["GroupId"] for group in answer["SecurityGroups"])
        return bool(ids)

    if not find():
        tags = {**instances.run_tags(run), instances.KEY_NAME: key_name}
        with _ignoring("InvalidGroup.Duplicate"):
            created = client.create_security_group(
                GroupName=name,
                Description="Lets the nodes of one launcher run reach each other",
                VpcId=vpc,
                TagSpecifications=[instances.tag_specification("security-group", tags)],
            )
            ids.append(created["GroupId"])
    if not ids and not poll(find, CONSISTENCY_SECONDS, None, pause=3):
        raise CloudError(f"EC2 says that the security group {name} exists, but does not list it. Try again.")
    rule: Any = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": ids[0]}]}
    with _ignoring("InvalidPermission.Duplicate"):
        despite(
            ["InvalidGroup.NotFound"],
            lambda: client.authorize_security_group_ingress(GroupId=ids[0], IpPermissions=[rule]),
        )
    return ids[0]


def own_groups(client: "EC2Client", run: str | None) -> dict[str, dict[str, str]]:
    """The tags of each group that a launch made, by group id."""
    wanted = exactly(f"tag:{instances.RUN}", run) if run else exactly("tag-key", instances.RUN)
    pages = client.get_paginator("describe_security_groups").paginate(Filters=[wanted])
    return {group["GroupId"]: tags_of(group) for page in pages for group in page["SecurityGroups"]}


def delete_group(client: "EC2Client", group: str) -> None:
    # Network interfaces hold on to a group for a little while after their instance has gone.
    with _ignoring("InvalidGroup.NotFound"):
        despite(["DependencyViolation"], lambda: client.delete_security_group(GroupId=group))


@contextmanager
def _ignoring(code: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if error_code(error) != code:
            raise
