"""What new instances will be like, and the requests that start them."""

import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from launcher.bundled import ami_file
from launcher.providers.ec2 import groups, host_keys, images, instances
from launcher.providers.ec2.catalog import Prices, type_name
from launcher.providers.ec2.node_diff import NodeDiff
from launcher.providers.ec2.owners import run_tags
from launcher.providers.ec2.settings import Ec2Settings
from launcher.providers.ec2.subnets import Reservation, Subnet
from launcher.providers.idle import IdleLimits
from launcher.settings.groups import RunSettings
from launcher.types import Slot, split_name


class NetworkSpec(NamedTuple):
    user_groups: Sequence[str]
    """The ids of the user's own security groups."""
    ssh_sources: Sequence[str]
    """What the run's own group has to admit."""
    asks_for_public_address: bool


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    run: RunSettings
    """Its owner is the text of an Owner, with the identity."""
    settings: Ec2Settings
    diff: NodeDiff
    subnets: Sequence[Subnet]
    """In the order to try them."""
    image: dict[str, Any]
    setup_for: Mapping[str, str]
    """If the image is a bare one, the accelerator of each instance type."""
    key_name: str | None
    """None if a key pair is to be made."""
    network: NetworkSpec
    reservation: Reservation | None
    prices: Prices
    idle_limits: IdleLimits
    login: str
    slots: Sequence[Slot]

    def hourly_cost(self, subnet: Subnet) -> float | None:
        """Return what the whole run costs once the job's nodes are up, spare ones included."""
        nodes = [*self.diff.reused, *(node for node in self.diff.spare if node.bills)]
        prices = [node.hourly_cost or self.prices.get((node.type, subnet.zone)) for node in nodes]
        prices += [self.prices.get((type_name(self.settings, name), subnet.zone)) for name in self.diff.missing]
        return None if None in prices else round(sum(filter(None, prices)), 6)

    def group_tags(self, key_name: str) -> dict[str, str]:
        return {**dict(self.settings.tags), **run_tags(self.run), instances.KEY_NAME: key_name}

    def placement_group(self, subnet: Subnet) -> str | None:
        if self.diff.template:
            return self.diff.template.placement_group
        asked = self.settings.placement_group
        return groups.placement_name(self.run, subnet.zone) if asked is True else asked or None

    def requests(self, subnet: Subnet, key_name: str, own_group: str, tags: dict[str, str]) -> list[dict[str, Any]]:
        """Return the parameters for RunInstances: one call per role, unless the missing ranks have gaps."""
        # A container's own network is one hop further from the instance's role.
        hops = {"HttpPutResponseHopLimit": 2} if any(slot.in_container for slot in self.slots) else {}
        shared = {
            "ImageId": self.image["ImageId"],
            "KeyName": key_name,
            **self._network(subnet, [*self.network.user_groups, own_group]),
            "MetadataOptions": {"HttpTokens": "required", "HttpEndpoint": "enabled", **hops},
            "BlockDeviceMappings": self._disks(),
            "InstanceInitiatedShutdownBehavior": "terminate" if self.settings.spot else "stop",
        }
        if placement_group := self.placement_group(subnet):
            shared["Placement"] = {"GroupName": placement_group}
        if profile := self.settings.instance_profile or (self.diff.template and self.diff.template.instance_profile):
            shared["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        shared = {key: value for key, value in shared.items() if value}
        return [{**self._request_for(subnet, names, tags), **shared} for names in _consecutive(self.diff.missing)]

    def _request_for(self, subnet: Subnet, names: Sequence[str], more_tags: dict[str, str]) -> dict[str, Any]:
        role, first_rank = split_name(names[0])
        instance_type = type_name(self.settings, names[0])
        token = secrets.token_hex(32)
        tags = {
            "Name": f"{self.run.run}/{role}",
            **dict(self.settings.tags),
            **run_tags(self.run),
            instances.ROLE: role,
            instances.FIRST_RANK: str(first_rank),
            instances.TOKEN_DIGEST: host_keys.token_digest(token),
            **more_tags,
        }
        if self.setup_for:
            tags[instances.SETUP] = self.setup_for[instance_type]
        if price := self.prices.get((instance_type, subnet.zone)):
            tags[instances.HOURLY_COST] = f"{price:.6f}"
        return {
            "InstanceType": instance_type,
            "MinCount": len(names),
            "MaxCount": len(names),
            # Made outside any retry, so that a request whose answer was lost starts nothing when it is repeated.
            "ClientToken": secrets.token_hex(16),
            "TagSpecifications": instances.tag_specifications(tags, "instance", "volume"),
            "UserData": self._user_data(token),
            **self._market(instance_type),
        }

    def _user_data(self, token: str) -> str:
        """Return a script that stores the login token and then arms the idle switch, which may exit."""
        variables = {"switch": ami_file("idle_switch.sh"), "login": self.login, **self.idle_limits._asdict()}
        lines = ["#cloud-boothook", "#!/bin/sh", host_keys.token_command(token)]
        lines += [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
        return "\n".join([*lines, ami_file("arm_idle_switch.sh")])

    def _market(self, instance_type: str) -> dict[str, Any]:
        if self.settings.spot:
            options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            return {"InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": options}}
        if not (self.reservation and self.reservation.instance_type == instance_type):
            return {}
        target = {"CapacityReservationTarget": {"CapacityReservationId": self.reservation.id}}
        block = {"InstanceMarketOptions": {"MarketType": "capacity-block"}} if self.reservation.is_block else {}
        return {"CapacityReservationSpecification": target, **block}

    def _network(self, subnet: Subnet, group_ids: list[str]) -> dict[str, Any]:
        if not self.network.asks_for_public_address:
            return {"SubnetId": subnet.id, "SecurityGroupIds": group_ids}
        interface = {"DeviceIndex": 0, "SubnetId": subnet.id, "Groups": group_ids, "DeleteOnTermination": True}
        return {"NetworkInterfaces": [{**interface, "AssociatePublicIpAddress": True}]}

    def _disks(self) -> list[dict[str, Any]]:
        """Return all the image's disks, because it may ask for some that outlive their instance."""
        disks = [disk for disk in self.image.get("BlockDeviceMappings", []) if "Ebs" in disk]
        sizes = {disk["DeviceName"]: disk["Ebs"]["VolumeSize"] for disk in disks}
        if self.settings.disk_gb:
            sizes[self.image["RootDeviceName"]] = self.settings.disk_gb
        elif self.image.get("RootDeviceName") in sizes:
            more = max((slot.disk_gb for slot in self.slots), default=0)
            sizes[self.image["RootDeviceName"]] += more + (images.SETUP_GB if self.setup_for else 0)
        return [
            {"DeviceName": name, "Ebs": {"DeleteOnTermination": True, "VolumeSize": size}}
            for name, size in sizes.items()
        ]


def _consecutive(names: Sequence[str]) -> Iterator[list[str]]:
    """Split the names into blocks of consecutive ranks of one role."""

    def block(numbered: tuple[int, str]) -> tuple[str, int]:
        role, rank = split_name(numbered[1])
        return role, rank - numbered[0]

    return ([name for _, name in group] for _, group in groupby(enumerate(names), block))
