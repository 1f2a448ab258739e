"""What is made for a run besides instances: its security group and placement groups. And their removal."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from launcher.concurrency import poll
from launcher.errors import CloudError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, Aws, AwsError
from launcher.providers.ec2.instances import exactly, tags_of
from launcher.providers.ec2.owners import Owner
from launcher.settings.groups import RunSettings

Group = dict[str, Any]
NOT_FOUND = "InvalidGroup.NotFound"
HAS_PLACEMENT = "launcher:has_placement_group"
"""On the security group, so that runs without one need neither the call nor the permission to look."""


def group_name(run: RunSettings) -> str:
    # Group names ignore case and run names do not; the digest also tells owners apart.
    return f"launcher-{run.run}-{hashlib.sha256(repr([run.owner, run.run]).encode()).hexdigest()[:8]}"


def find_groups(aws: Aws, *filters: Any) -> list[Group]:
    return aws.listing("ec2:DescribeSecurityGroups", "SecurityGroups", Filters=filters)


def find_named(aws: Aws, name: str, vpc: str) -> Group | None:
    return next(iter(find_groups(aws, exactly("group-name", name), exactly("vpc-id", vpc))), None)


def create_group(aws: Aws, name: str, vpc: str, purpose: str, tags: Mapping[str, str]) -> str | None:
    """Its id, or None if the name is taken."""
    specifications = instances.tag_specifications(tags, "security-group")
    return aws.call(
        "ec2:CreateSecurityGroup",
        ignoring=["InvalidGroup.Duplicate"],
        GroupName=name,
        Description=purpose,
        VpcId=vpc,
        TagSpecifications=specifications,
    ).get("GroupId")


def authorize(aws: Aws, group: str, rule: Mapping[str, Any]) -> None:
    aws.call(
        "ec2:AuthorizeSecurityGroupIngress",
        retry_on=[NOT_FOUND],
        ignoring=["InvalidPermission.Duplicate"],
        GroupId=group,
        IpPermissions=[rule],
    )


def set_tags(aws: Aws, resources: Sequence[str], tags: Mapping[str, str]) -> None:
    retry_on = [NOT_FOUND, "InvalidInstanceID.NotFound"]
    aws.call("ec2:CreateTags", retry_on=retry_on, Resources=resources, Tags=instances.tag_list(tags))


def ensure_group(aws: Aws, run: RunSettings, vpc: str, tags: Mapping[str, str]) -> Group:
    """The run's security group. Safe to repeat, and completes one that a killed launch left half made."""
    name = group_name(run)
    made = create_group(aws, name, vpc, "Lets the nodes of one launcher run reach each other", tags)
    found: list[Group] = [{"GroupId": made}] if made else []

    def is_found() -> bool:
        found.extend(filter(None, [find_named(aws, name, vpc)]))
        return bool(found)

    if not (found or poll(is_found, CONSISTENCY_SECONDS, aws.interrupt, pause=3)):
        raise CloudError(f"EC2 says that the security group {name} exists, but does not list it. Try again.")
    group = found[0]
    authorize(aws, group["GroupId"], {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group["GroupId"]}]})
    return group


def placement_name(run: RunSettings, zone: str) -> str:
    return f"{group_name(run)}-{zone}"


def ensure_placement_group(aws: Aws, name: str, security_group: str, tags: Mapping[str, str]) -> None:
    set_tags(aws, [security_group], {HAS_PLACEMENT: "true"})
    aws.call(
        "ec2:CreatePlacementGroup",
        ignoring=["InvalidPlacementGroup.Duplicate"],
        GroupName=name,
        Strategy="cluster",
        TagSpecifications=instances.tag_specifications(tags, "placement-group"),
    )


def find_placement_groups(aws: Aws, *filters: Any) -> list[Group]:
    return aws.listing("ec2:DescribePlacementGroups", "PlacementGroups", Filters=filters)


def groups_by_run(aws: Aws, run: str | None) -> dict[tuple[str, Owner], list[Group]]:
    """All that launches made, by run and owner, in the order for removing them."""
    wanted = exactly(f"tag:{instances.RUN}", run) if run else exactly("tag-key", instances.RUN)
    found = find_groups(aws, wanted)
    if any(HAS_PLACEMENT in tags_of(group) for group in found):
        found = [*find_placement_groups(aws, wanted), *found]
    by_run: dict[tuple[str, Owner], list[Group]] = {}
    for group in found:
        tags = tags_of(group)
        if run in (None, tags[instances.RUN]):
            by_run.setdefault((tags[instances.RUN], Owner.from_tags(tags)), []).append(group)
    return by_run


def describe(group: Group) -> str:
    return (
        f"the placement group {group['GroupName']}" if "Strategy" in group else f"the security group {group['GroupId']}"
    )


def delete(aws: Aws, group: Group, has_nodes: Callable[[], bool] = bool) -> bool:
    """False if the group turns out to have nodes, which a listing had missed."""
    doing = f"remove {describe(group)}"
    holding: list[AwsError] = []

    def is_settled() -> bool:
        holding.clear()
        try:
            if "Strategy" in group:
                gone = ["InvalidPlacementGroup.Unknown"]
                aws.call("ec2:DeletePlacementGroup", doing=doing, ignoring=gone, GroupName=group["GroupName"])
            else:
                aws.call("ec2:DeleteSecurityGroup", doing=doing, ignoring=[NOT_FOUND], GroupId=group["GroupId"])
        except AwsError as error:
            # Network interfaces hold on to a group for a little while after their instance has gone.
            if error.code not in ("DependencyViolation", "InvalidPlacementGroup.InUse"):
                raise
            holding.append(error)
        return not holding or has_nodes()

    if not poll(is_settled, CONSISTENCY_SECONDS, None, pause=3):
        raise holding[0]
    return not holding
