"""Where a run's instances can go. All of them share one subnet."""

import ipaddress
from collections.abc import Collection
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.instances import exactly


class Subnet(NamedTuple):
    vpc: str
    subnet: str
    zone: str
    gives_public_addresses: bool
    sample_address: str
    """One that a node could have there."""


class Reservation(NamedTuple):
    id: str
    instance_type: str
    zone: str
    available: int
    is_block: bool


def find_sites(aws: Aws, subnet: str | None, zone: str | None, types: Collection[str]) -> list[Subnet]:
    """That subnet, else the default subnet of each zone that offers every type."""
    wanted = exactly("subnet-id", subnet) if subnet else exactly("default-for-az", "true")
    subnets = aws.listing("ec2:DescribeSubnets", "Subnets", Filters=[wanted])
    if not subnets:
        what = f"subnet {subnet}. Check --subnet" if subnet else "default VPC. Name a subnet with --subnet"
        raise SettingsError(f"{aws.region} has no {what}.")
    by_zone = {each["AvailabilityZone"]: _as_site(each) for each in subnets}
    if zone and zone not in by_zone:
        raise SettingsError(f"There is no subnet to use in {zone}, only in {', '.join(sorted(by_zone))}.")
    zones = [zone] if zone else sorted(by_zone)
    offered = _zones_by_type(aws, types) if types else {}
    if sites := [by_zone[each] for each in zones if all(each in offered[name] for name in types)]:
        return sites
    offers = "; ".join(f"{name}: {', '.join(offered[name]) or 'nowhere'}" for name in sorted(types))
    raise SettingsError(
        f"None of {', '.join(zones)} offers every instance type ({offers}).\n"
        "Change --worker_type, --ps_type, --zone or --region."
    )


def find_reservation(aws: Aws, reservation: str) -> Reservation:
    found = aws.listing(
        "ec2:DescribeCapacityReservations",
        "CapacityReservations",
        ignoring=["InvalidCapacityReservationId"],
        CapacityReservationIds=[reservation],
    )
    if not found:
        raise SettingsError(f"There is no capacity reservation {reservation} in {aws.region}.")
    (details,) = found
    if details["State"] != "active":
        raise SettingsError(f"The capacity reservation {reservation} is {details['State']}, not active.")
    is_block = details.get("ReservationType") == "capacity-block"
    count = details["AvailableInstanceCount"]
    return Reservation(reservation, details["InstanceType"], details["AvailabilityZone"], count, is_block)


def has_internet_gateway(aws: Aws, site: Subnet) -> bool:
    tables = aws.listing("ec2:DescribeRouteTables", "RouteTables", Filters=[exactly("vpc-id", site.vpc)])
    links = [(link, table) for table in tables for link in table.get("Associations", [])]
    own = [table for link, table in links if link.get("SubnetId") == site.subnet]
    table = (own or [table for link, table in links if link.get("Main")])[0]
    return any(route.get("GatewayId", "").startswith("igw-") for route in table["Routes"])


def _as_site(subnet: dict[str, Any]) -> Subnet:
    if not subnet.get("CidrBlock"):
        raise SettingsError(f"The subnet {subnet['SubnetId']} has no IPv4 addresses. Name another with --subnet.")
    sample = str(ipaddress.ip_network(subnet["CidrBlock"], strict=False)[4])
    public = bool(subnet.get("MapPublicIpOnLaunch"))
    return Subnet(subnet["VpcId"], subnet["SubnetId"], subnet["AvailabilityZone"], public, sample)


def _zones_by_type(aws: Aws, types: Collection[str]) -> dict[str, list[str]]:
    offerings = aws.listing(
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=[exactly("instance-type", *types)],
    )
    return {name: sorted(each["Location"] for each in offerings if each["InstanceType"] == name) for name in types}
