"""Elastic IPs, for nodes with several network interfaces, to which EC2 gives no public address.

An address bills, and outlives its instance. So a run's addresses are tagged, reused by replacements, and released as
soon as a command finds them without a node.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.concurrency import poll
from launcher.errors import CloudError, OverQuota
from launcher.events import Listener, Phase
from launcher.providers.ec2 import groups, instances, quotas
from launcher.providers.ec2.api import ADDRESS, CONSISTENCY_SECONDS, Aws, AwsError
from launcher.providers.ec2.denials import DENIED, FORBIDDEN
from launcher.providers.ec2.efa import WITHOUT_EFA, explaining_denials
from launcher.providers.ec2.instances import Instance
from launcher.providers.ec2.owners import Owner
from launcher.settings.groups import RunSettings
from launcher.types import Node, plural

Address = dict[str, Any]
HAS_ADDRESSES = "launcher:has_elastic_ips"
"""On the security group, which every launch lists anyway."""
QUOTA = quotas.Quota("Elastic IPs", "L-0263D0A3")
IN_USE = "InvalidIPAddress.InUse"


def tagged(aws: Aws, run: str | None, *, may_be_denied: bool = False) -> list[Address]:
    """Return the addresses of that run, or of any. Someone who never uses EFA needs no permission to list them."""
    denials = (*DENIED, FORBIDDEN) if may_be_denied else ()
    return aws.listing("ec2:DescribeAddresses", instances.of_run(run), ignoring=denials)


def of_run(aws: Aws, run: str, owner: Owner) -> list[Address]:
    return [address for address in tagged(aws, run) if groups.run_of(address) == (run, owner)]


def describe(address: Address) -> str:
    return f"the Elastic IP {address['PublicIp']}"


def unused(aws: Aws, addresses: Sequence[Address]) -> list[Address]:
    """Return those that are attached to nothing, or to an instance that has ended."""
    holders = instances.describe_ids(aws, [address["InstanceId"] for address in addresses if address.get("InstanceId")])
    ended = {node.id for node in holders.values() if node.ended}
    return [address for address in addresses if not address.get("AssociationId") or address.get("InstanceId") in ended]


def shortage(aws: Aws, run: str, owner: Owner, nodes: int) -> OverQuota | None:
    """Return an error if the region's quota has no room for that many new nodes."""
    used = list(filter(_counts_against_quota, aws.listing("ec2:DescribeAddresses")))
    needed = nodes - len(unused(aws, [address for address in used if groups.run_of(address) == (run, owner)]))
    if needed <= 0 or needed + len(used) <= (limit := quotas.limit_of(aws, QUOTA)):
        return None
    return OverQuota(
        f"The launch needs {plural(needed, 'Elastic IP')}, because EC2 gives a node with several EFA interfaces no "
        f"public address. The quota is {limit}, and {len(used)} are in use.\n{_advice(aws, str(needed + len(used)))}"
    )


def _counts_against_quota(address: Address) -> bool:
    """Those of load balancers and other services do not, nor do those from a range that the account brought along."""
    return not address.get("ServiceManaged") and address.get("PublicIpv4Pool", "amazon") == "amazon"


def complete(
    aws: Aws, nodes: Sequence[Node], holder: str, user_tags: Mapping[str, str], report: Listener
) -> list[Node]:
    """Return the running nodes of one run, each with its Elastic IP, also after a launch that was killed halfway."""
    lacking = [node for node in map(Instance.of, nodes) if node.needs_elastic_ip and not node.public_address]
    if not lacking:
        return list(nodes)
    first = lacking[0]
    run, owner = str(first.run), Owner.of(first)
    tags = {**user_tags, **owner.tags(run), instances.KEY_NAME: str(first.key_name)}

    def are_listed() -> bool:
        in_use = {address["PublicIp"] for address in of_run(aws, run, owner) if address.get("AssociationId")}
        _raise_loss(aws, lacking)
        return in_use >= set(attached.values())

    # Under the claim, no other command takes a new address for an unused one.
    with groups.claimed(aws, RunSettings(run=run, owner=str(owner)), str(first.vpc), holder, tags, report):
        report(Phase("Attaching Elastic IPs"))
        try:
            with explaining_denials():
                attached = _attach(aws, lacking, of_run(aws, run, owner), tags)
        except CloudError:
            _raise_loss(aws, lacking)
            raise
        poll(are_listed, CONSISTENCY_SECONDS, aws.interrupt, pause=2)
    return [replace(node, public_address=attached.get(node.id, node.public_address)) for node in nodes]


def _raise_loss(aws: Aws, nodes: Sequence[Node]) -> None:
    for node in instances.refreshed(aws, nodes).values():
        if not node.bills:
            raise instances.lost(node)


def _attach(aws: Aws, nodes: Sequence[Instance], own: Sequence[Address], tags: Mapping[str, str]) -> dict[str, str]:
    """Return each node's address, by id. The run's `own` addresses are used first."""
    attached = {address.get("InstanceId"): address for address in own}
    free = unused(aws, own)
    for node in nodes:
        if node.id in attached:
            continue
        attached[node.id] = address = free.pop() if free else _allocate(aws, str(node.zone), tags)
        aws.call(
            "ec2:AssociateAddress",
            doing=f"give {node.name} an Elastic IP",
            retry_on=[ADDRESS.not_found],
            target=(ADDRESS, [address["AllocationId"]]),
            AllocationId=address["AllocationId"],
            NetworkInterfaceId=node.primary_interface,
            AllowReassociation=True,
        )
    return {node.id: attached[node.id]["PublicIp"] for node in nodes}


def release(aws: Aws, address: Address) -> None:
    if association := address.get("AssociationId"):
        with suppress(AwsError):  # It ends by itself with the instance. If it is in the way, the next call says so.
            aws.call("ec2:DisassociateAddress", AssociationId=association)
    aws.call(
        "ec2:ReleaseAddress",
        doing=f"release {describe(address)}",
        retry_on=[IN_USE],
        ignoring=[ADDRESS.not_found],
        target=(ADDRESS, [address["AllocationId"]]),
        AllocationId=address["AllocationId"],
        NetworkBorderGroup=address.get("NetworkBorderGroup", aws.region),
    )


def _allocate(aws: Aws, zone: str, tags: Mapping[str, str]) -> Address:
    try:
        return aws.call(
            "ec2:AllocateAddress",
            doing="allocate an Elastic IP",
            Domain="vpc",
            NetworkBorderGroup=zone[:-1],  # The region, or the group of a Local Zone.
            TagSpecifications=instances.tag_specifications(tags, "elastic-ip"),
        )
    except AwsError as error:
        if error.code == "AddressLimitExceeded":
            raise CloudError(f"{error}\n{_advice(aws, 'ADDRESSES')}") from error
        raise


def _advice(aws: Aws, wanted: str) -> str:
    return (
        f"Use a private --subnet that has a NAT gateway, or {WITHOUT_EFA}, or ask AWS to raise the quota:\n"
        f"{quotas.increase_command(aws, QUOTA, wanted)}"
    )
