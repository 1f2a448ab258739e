"""Where a run's instances go, and the checks that come before spending."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from launcher.core import Node, plural, split_name
from launcher.errors import SettingsError, command_hint
from launcher.providers.ec2.api import error_code
from launcher.providers.ec2.instances import exactly
from launcher.settings.groups import Ec2Settings

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client

REQUIRED = {"ami": "AMI", "key_name": "KEY_NAME", "security_group": "SECURITY_GROUP"}


@dataclass(frozen=True)
class Site:
    vpc: str
    subnet: str
    zone: str
    user_group: str


def check_required(settings: Ec2Settings) -> None:
    if missing := [name for name in REQUIRED if not getattr(settings, name)]:
        raise SettingsError(
            f"A launch on EC2 needs {', '.join(f'{REQUIRED[name]} (--{name})' for name in missing)}.\n"
            "Set them, or run on this computer with --provider=local."
        )


def instance_type(settings: Ec2Settings, node_name: str) -> str:
    return settings.ps_type if split_name(node_name)[0] == "ps" else settings.worker_type


def count_gpus(client: "EC2Client", name: str) -> int:
    types = _or_none(lambda: client.describe_instance_types(InstanceTypes=[name]), "InvalidInstanceType")  # type: ignore[list-item]
    if not types or not types["InstanceTypes"]:
        hint = " The p2 and p3 types are retired: try g4dn, g5 or g6." if name.startswith(("p2.", "p3.")) else ""
        raise SettingsError(f"{client.meta.region_name} has no instance type {name}.{hint}")
    return sum(gpu["Count"] for gpu in types["InstanceTypes"][0].get("GpuInfo", {}).get("Gpus", []))


def check_image(client: "EC2Client", image: str) -> None:
    images = _or_none(lambda: client.describe_images(ImageIds=[image]), "InvalidAMIID")
    if not images or not images["Images"]:
        raise SettingsError(
            f"There is no image {image} in {client.meta.region_name}. Images belong to one region: "
            "check AMI and --region."
        )


def public_key(client: "EC2Client", key_name: str) -> str | None:
    """The key pair's public half in base64, if EC2 tells."""
    pairs = _or_none(lambda: client.describe_key_pairs(KeyNames=[key_name], IncludePublicKey=True), "InvalidKeyPair")
    if not pairs or not pairs["KeyPairs"]:
        raise SettingsError(
            f"There is no key pair {key_name} in {client.meta.region_name}. Key pairs belong to one region: "
            "check KEY_NAME and --region."
        )
    words = pairs["KeyPairs"][0].get("PublicKey", "").split()
    return words[1] if len(words) > 1 and words[1].startswith("AAAA") else None


def check_reusable(settings: Ec2Settings, existing: Sequence[Node]) -> None:
    differences = {
        f"{what} {has}, not {wanted}"
        for node in existing
        for what, has, wanted in [
            (f"the {split_name(node.name)[0]} type", node.type, instance_type(settings, node.name)),
            ("the image", node.image, settings.ami),
            ("the key pair", node.key_name, settings.key_name),
            ("the zone", node.zone, settings.zone),
            ("the subnet", node.subnet, settings.subnet),
        ]
        if wanted and has != wanted
    }
    if differences:
        run = existing[0].run
        raise SettingsError(
            f"Run {run} exists with {'; '.join(sorted(differences))}. Its {plural(len(existing), 'node')} "
            "stay as they are, and running ones bill.\n"
            f"Pick another name with --run, or end it: {command_hint('terminate', f'--run={run}')}"
        )


def find_site(client: "EC2Client", settings: Ec2Settings, types: Collection[str], existing: Sequence[Node]) -> Site:
    """One subnet for the whole run, in a zone that offers every type. Existing nodes decide it."""
    region = client.meta.region_name
    subnet_id = next((node.subnet for node in existing if node.subnet), settings.subnet)
    wanted = exactly("subnet-id", subnet_id) if subnet_id else exactly("default-for-az", "true")
    subnets = client.describe_subnets(Filters=[wanted])["Subnets"]
    if not subnets:
        what = f"subnet {subnet_id}. Check --subnet" if subnet_id else "default VPC. Name a subnet with --subnet"
        raise SettingsError(f"{region} has no {what}.")
    by_zone = {each["AvailabilityZone"]: each for each in subnets}
    if settings.zone and settings.zone not in by_zone:
        raise SettingsError(f"There is no subnet to use in {settings.zone}, only in {', '.join(sorted(by_zone))}.")
    zones = [settings.zone] if settings.zone else sorted(by_zone)
    offered = _zones_by_type(client, types)
    zone = next((zone for zone in zones if all(zone in offered[name] for name in types)), None)
    if zone is None:
        offers = "; ".join(f"{name}: {', '.join(offered[name]) or 'nowhere'}" for name in sorted(types))
        raise SettingsError(
            f"None of {', '.join(zones)} offers every instance type ({offers}).\n"
            "Change --worker_type, --ps_type, --zone or --region."
        )
    vpc = by_zone[zone]["VpcId"]
    return Site(vpc, by_zone[zone]["SubnetId"], zone, _find_group(client, str(settings.security_group), vpc))


def _zones_by_type(client: "EC2Client", types: Collection[str]) -> Mapping[str, list[str]]:
    pages = client.get_paginator("describe_instance_type_offerings").paginate(
        LocationType="availability-zone", Filters=[exactly("instance-type", *types)]
    )
    offerings = [each for page in pages for each in page["InstanceTypeOfferings"]]
    return {name: sorted(each["Location"] for each in offerings if each["InstanceType"] == name) for name in types}


def _find_group(client: "EC2Client", group: str, vpc: str) -> str:
    field = "group-id" if group.startswith("sg-") else "group-name"
    found = client.describe_security_groups(Filters=[exactly(field, group)])["SecurityGroups"]
    for each in found:
        if each["VpcId"] == vpc:
            return each["GroupId"]
    if found:
        raise SettingsError(
            f"The security group {group} is in {found[0]['VpcId']}, but the nodes would be in {vpc}. "
            "Name a subnet of the group's VPC with --subnet."
        )
    raise SettingsError(
        f"There is no security group {group} in {client.meta.region_name}. Check SECURITY_GROUP and --region."
    )


def _or_none(call: Callable[[], Any], code_prefix: str) -> Any:
    try:
        return call()
    except ClientError as error:
        if error_code(error).startswith(code_prefix):
            return None
        raise
