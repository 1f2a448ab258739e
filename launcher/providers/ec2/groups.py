"""Create, find and remove a run's security group and placement groups."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tenacity

from launcher.concurrency import poll, retrying
from launcher.errors import CloudError
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, Aws, AwsError
from launcher.providers.ec2.instances import exactly, tags_of
from launcher.providers.ec2.owners import Owner
from launcher.settings.groups import RunSettings

Group = dict[str, Any]
NOT_FOUND = "InvalidGroup.NotFound"
IN_USE = ("DependencyViolation", "InvalidPlacementGroup.InUse")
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
    """Return the new security group's id, or None if the name is taken."""
    return aws.call(
        "ec2:CreateSecurityGroup",
        ignoring=["InvalidGroup.Duplicate"],
        GroupName=name,
        Description=purpose,
        VpcId=vpc,
        TagSpecifications=instances.tag_specifications(tags, "security-group"),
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
    """Return the run's security group. It is safe to repeat, and completes one that a killed launch left half made."""
    name = group_name(run)
    group: Group | None
    if made := create_group(aws, name, vpc, "Lets the nodes of one launcher run reach each other", tags):
        group = {"GroupId": made}
    elif not (group := poll(lambda: find_named(aws, name, vpc), CONSISTENCY_SECONDS, aws.interrupt, pause=3)):
        raise CloudError(f"EC2 says that the security group {name} exists, but does not list it. Try again.")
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
    """Return all groups that launches made, by run and owner, in the order for removing them."""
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
    if "Strategy" in group:
        return f"the placement group {group['GroupName']}"
    return f"the security group {group['GroupId']}"


def delete(aws: Aws, group: Group, has_nodes: Callable[[], bool]) -> bool:
    """Delete the group. Return False if it turns out to have nodes, which a listing had missed."""
    doing = f"remove {describe(group)}"

    def try_once() -> bool:
        try:
            if "Strategy" in group:
                gone = ["InvalidPlacementGroup.Unknown"]
                aws.call("ec2:DeletePlacementGroup", doing=doing, ignoring=gone, GroupName=group["GroupName"])
            else:
                aws.call("ec2:DeleteSecurityGroup", doing=doing, ignoring=[NOT_FOUND], GroupId=group["GroupId"])
        except AwsError as error:
            if error.code in IN_USE and has_nodes():
                return False
            raise
        return True

    # Network interfaces hold on to a group for a little while after their instance has gone.
    is_in_use = tenacity.retry_if_exception(lambda error: isinstance(error, AwsError) and error.code in IN_USE)
    return bool(retrying(CONSISTENCY_SECONDS, None, longest_pause=3, retry=is_in_use)(try_once))
