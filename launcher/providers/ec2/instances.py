"""Instances as Nodes. Their tags are a stored format: see docs/formats.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from launcher.core import Node
from launcher.settings.groups import RunSettings

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client

FORMAT, RUN, OWNER, ROLE, FIRST_RANK, LAUNCH, KEY_NAME = (
    f"launcher:{name}" for name in ("format", "run", "owner", "role", "first_rank", "launch", "key_name")
)
MOST_FILTER_VALUES = 200


def run_tags(run: RunSettings) -> dict[str, str]:
    return {FORMAT: "1", RUN: run.run, OWNER: run.owner}


def tag_specification(resource: str, tags: Mapping[str, str]) -> Any:
    return {"ResourceType": resource, "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}


def tags_of(resource: Mapping[str, Any]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def exactly(name: str, *values: str) -> Any:
    """A filter in which `*` and `?` are no wildcards."""
    return {"Name": name, "Values": [re.sub(r"([*?\\])", r"\\\1", value) for value in values]}


def describe(client: "EC2Client", *filters: Any) -> list[Node]:
    """Oldest first, ended ones too."""
    pages = client.get_paginator("describe_instances").paginate(Filters=filters)
    instances = (each for page in pages for group in page["Reservations"] for each in group["Instances"])
    return sorted((as_node(each, client.meta.region_name) for each in instances), key=lambda n: (n.launched, n.id))


def describe_ids(client: "EC2Client", ids: Sequence[str]) -> dict[str, Node]:
    """By filter, which leaves out an unknown id where `InstanceIds` would fail the whole call."""
    return {node.id: node for batch in batches(ids) for node in describe(client, exactly("instance-id", *batch))}


def batches(ids: Sequence[str]) -> Iterable[Sequence[str]]:
    return (ids[start : start + MOST_FILTER_VALUES] for start in range(0, len(ids), MOST_FILTER_VALUES))


def as_node(instance: Mapping[str, Any], region: str) -> Node:
    tags = tags_of(instance)
    ours = RUN in tags and ROLE in tags and tags.get(FIRST_RANK, "").isdecimal()
    state = instance["State"]["Name"]
    return Node(
        id=instance["InstanceId"],
        provider="ec2",
        run=tags[RUN] if ours else None,
        owner=tags.get(OWNER),
        # One call gives all its instances the same tags, so a rank is the call's first plus the launch index.
        name=f"{tags[ROLE]}/{int(tags[FIRST_RANK]) + instance['AmiLaunchIndex']}" if ours else tags.get("Name", ""),
        state=state,
        type=instance["InstanceType"],
        launched=instance["LaunchTime"],
        region=region,
        zone=instance.get("Placement", {}).get("AvailabilityZone"),
        subnet=instance.get("SubnetId"),
        image=instance.get("ImageId"),
        key_name=instance.get("KeyName"),
        public_address=instance.get("PublicIpAddress"),
        private_address=instance.get("PrivateIpAddress"),
        reason=instance.get("StateReason", {}).get("Message") or None,
        bills=state in ("pending", "running"),
    )
