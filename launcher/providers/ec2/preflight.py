"""Check a launch against the account before anything is created, and work out its LaunchSpec."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from launcher.concurrency import try_all
from launcher.errors import CloudError, LauncherError, Problems, SettingsError
from launcher.events import Listener
from launcher.providers.ec2 import (
    addresses,
    disks,
    efa,
    file_systems,
    firewall,
    gpu_checks,
    groups,
    images,
    quotas,
    reservations,
    subnets,
)
from launcher.providers.ec2.api import Aws, optional
from launcher.providers.ec2.catalog import Catalog, InstanceType, Prices, look_up_prices, type_name
from launcher.providers.ec2.file_system_rules import Clients
from launcher.providers.ec2.gpu_checks import KnownImage
from launcher.providers.ec2.instances import exactly
from launcher.providers.ec2.launch_spec import LaunchSpec, NetworkSpec, NodeDiff, is_worker
from launcher.providers.ec2.owners import Owner
from launcher.providers.ec2.placement_scores import likeliest_first
from launcher.providers.ec2.reservations import Reservation
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.ec2.subnets import Subnet
from launcher.providers.idle import IdleSwitch
from launcher.remote.ssh.keys import Identity
from launcher.settings.groups import Settings
from launcher.types import Framework, Slot, dollars

MAX_TAGS = 31
"""EC2 allows 50, and up to 19 are ours."""
MAX_USER_GROUPS = 15
"""No quota allows more than 16 groups on an interface, and one is the run's own."""


@dataclass(frozen=True)
class Ec2Preflight:
    """The inputs that all checks share. A check whose own input could not be found is skipped."""

    aws: Aws
    settings: Settings
    catalog: Catalog
    ssh: SshAccess
    diff: NodeDiff
    report: Listener

    @property
    def _ec2(self) -> Ec2Settings:
        return self.settings.of(Ec2Settings)

    @property
    def _new_types(self) -> list[str]:
        """Return the instance type of each node that has to be created."""
        return [type_name(self._ec2, name) for name in self.diff.missing]

    def launch_spec(self, slots: Sequence[Slot], switch: IdleSwitch) -> LaunchSpec:
        """Return what the missing nodes will be like, or raise all problems at once."""
        key_name = self._ec2.key_name or (self.diff.template.key_name if self.diff.template else None)
        problems = Problems(map(SettingsError, _option_problems(self._ec2)))
        with problems.noted():
            firewall.parse_sources(self.settings.access.ssh_from)
        with problems.noted():
            self.diff.check_reusable(self._ec2)

        identity, found_image, reservation, *found_types = _side_by_side(
            problems,
            partial(self._find_key, key_name),
            partial(self._find_image, slots[0].framework),
            self._find_reservation,
            *(partial(self.catalog.require, name) for name in dict.fromkeys(self._new_types)),
        )
        image, is_bare = found_image or ({}, False)
        types: list[InstanceType] = list(filter(None, found_types))
        problems += map(SettingsError, _hardware_problems(self._ec2, types, image))
        known_image = KnownImage()
        if image or any(slot.gpus for slot in slots):  # Otherwise it is not worth a call.
            known_image = self._known_image(image, slots[0].framework)
        efa_layout: Sequence[efa.Interface] = ()
        root_speed = None
        with problems.noted():
            if worker := self.catalog.find(self._ec2.worker_type):
                device = self.settings.task.device
                problems += map(SettingsError, gpu_checks.problems(worker, known_image, slots, device))
                if any(map(is_worker, self.diff.missing)):
                    root_speed = disks.root_speed(self.settings, worker, image)
                    efa_layout = efa.interfaces_for_new_workers(self._ec2.efa, worker, slots, self.diff.workers)
        if reservation:
            problems += map(SettingsError, reservations.problems(self._ec2, reservation, self._new_types))
            switch.stop_by(reservation.cutoff)
        with problems.noted():
            switch.check_cutoff()

        _, candidates = _side_by_side(
            problems, self._check_placement_group, partial(self._find_subnets, types, reservation)
        )
        network, _, prices = _side_by_side(
            problems,
            partial(self._find_network, candidates, identity),
            partial(self._check_quota, reservation),
            partial(self._find_prices, types, candidates, reservation),
        )
        spec = LaunchSpec(
            run=self.settings.run,
            settings=self._ec2,
            slots=slots,
            diff=self.diff,
            subnets=network.subnets if network else candidates or [],
            image=image,
            setup_for={found.name: found.accelerator for found in types} if is_bare else {},
            known_image=known_image,
            key_name=key_name,
            network=network,
            reservation=reservation,
            prices=prices or {},
            idle_limits=switch.limits,
            block_limits=switch.block_limits,
            login=self.settings.access.ssh_user,
            root_speed=root_speed,
            efa_layout=efa_layout,
            unclustered_types=[found.name for found in types if not found.can_cluster],
        )
        with problems.noted():
            if efa_layout and network:
                self._check_efa(spec)
        with problems.noted():
            spec = _within_cost_limit(spec, self.settings.limits.max_hourly_cost, needs_price=not problems)
        problems.raise_all()
        return replace(spec, subnets=likeliest_first(self.aws, spec, self.report))

    def _find_key(self, key_name: str | None) -> Identity | None:
        if key_name:
            return self.ssh.identity(key_name, must_exist=bool(self.diff.missing))
        return self.ssh.identity_to_import()

    def _find_image(self, framework: Framework) -> tuple[dict[str, Any], bool] | None:
        """Return the new nodes' image as EC2 describes it, and whether it is a bare one that must be set up."""
        if not self.diff.missing:
            return None
        template, recipe = self.diff.template, self.settings.of(RecipeSettings)
        if ami := template.image if template else self._ec2.ami:
            return images.describe(self.aws, ami), bool(template and template.setup_for)
        worker_type = self.catalog.require(self._ec2.worker_type)
        if built := images.newest_built(self.aws, worker_type, recipe, framework):
            return images.describe(self.aws, built.id), False
        return images.describe(self.aws, images.base_image(self.aws, worker_type, recipe)), True

    def _known_image(self, image: dict[str, Any], framework: Framework) -> KnownImage:
        """The image is one that the launcher chose by the recipe, or else the user's or that of the run's nodes."""
        template, by_recipe = self.diff.template, KnownImage.of_recipe(self.settings.of(RecipeSettings), framework)
        if not (template or self._ec2.ami):
            return by_recipe
        if template and not image:
            with suppress(LauncherError):  # Nodes outlive their image.
                image = images.describe(self.aws.brief, str(template.image))
        if template and template.setup_for:
            return by_recipe._replace(has_default_driver=images.GPU_BASE_NAME in image.get("Name", ""))
        return KnownImage.of_ami(images.Image.of(image)) if image else KnownImage()

    def _find_reservation(self) -> Reservation | None:
        name = self._ec2.capacity_reservation
        return reservations.find_with_room(self.aws, name) if name and self.diff.missing else None

    def _check_placement_group(self) -> None:
        name = self._ec2.placement_group
        is_named = self.diff.missing and name and name is not True
        if is_named and not self.aws.listing("ec2:DescribePlacementGroups", exactly("group-name", str(name))):
            raise SettingsError(
                f"There is no placement group {name} in {self.aws.region}. --placement_group alone makes one."
            )

    def _find_subnets(self, types: Sequence[InstanceType], reservation: Reservation | None) -> list[Subnet]:
        subnet_id, zone = self._ec2.subnet, self._ec2.zone
        if self.diff.template:
            subnet_id, zone = self.diff.template.subnet, None
        if reservation:
            zone = reservation.zone
        return subnets.find_subnets(self.aws, subnet_id, zone, [found.name for found in types])

    def _find_network(self, candidates: Sequence[Subnet] | None, identity: Identity | None) -> NetworkSpec | None:
        """Return how new nodes must be set up for SSH from this computer to get through."""
        if not candidates:
            return None
        first = candidates[0]
        ssh, access = self.ssh, self.ssh.access
        has_role = self._ec2.instance_profile or any(node.instance_profile for node in self.diff.existing)
        tunnel = ssh.plan_tunnel(first, self.diff.template, has_role=bool(has_role))
        named = [firewall.find_user_group(self.aws, name, first.vpc) for name in self._ec2.security_group]
        for group in named:
            firewall.warn_of_open_task_ports(group, self.report)
        user_groups = list(dict.fromkeys(group["GroupId"] for group in named)) or self._inherited_groups(first.vpc)
        # With a group of the user's, the subnet decides about public addresses, as it does for their other instances.
        asks_for_public_address = False
        if self.diff.missing and not (user_groups or ssh.is_private or ssh.has_jump(first.sample_address)):
            asks_for_public_address = not all(subnet.gives_public_addresses for subnet in candidates)
        is_public = not ssh.is_private and (first.gives_public_addresses or asks_for_public_address)

        problems, sources = Problems(), []
        with problems.noted(), optional(self.report, "The subnet's routes were not checked."):
            if is_public and self.diff.missing:
                candidates = subnets.reachable_from_internet(self.aws.brief, candidates)
        with problems.noted():
            needs_rule = self.diff.missing and (access.ssh_from or not user_groups)
            if needs_rule and tunnel:
                sources = ssh.tunnel_sources(tunnel, first.vpc)
            elif needs_rule:
                sources = ssh.sources(None if is_public else first.sample_address, identity)
            elif named and not access.ssh_from and not (tunnel and tunnel.is_session_manager):
                firewall.check_admits_ssh(named, access.ssh_port, lambda: self._own_address() if is_public else None)
        with problems.noted():
            clients = [Clients(node.security_groups, exist=True) for node in self.diff.reused]
            if self.diff.missing:
                clients.append(Clients(tuple(user_groups), exist=False))
            candidates = file_systems.usable_subnets(self.aws, self.settings, candidates, clients, self.report)
        problems.raise_all()
        return NetworkSpec(user_groups, sources, asks_for_public_address, candidates, tunnel.tag if tunnel else None)

    def _inherited_groups(self, vpc: str) -> list[str]:
        """Return the user's security groups that new nodes take over from the run's other nodes."""
        if not (self.diff.template and self.diff.missing):
            return []
        own = groups.find_named(self.aws, groups.group_name(self.settings.run), vpc) or {}
        return [group_id for group_id in self.diff.template.security_groups if group_id != own.get("GroupId")]

    def _own_address(self) -> str | None:
        with suppress(CloudError):
            return self.ssh.sources(None, None)[0].removesuffix("/32")
        return None

    def _check_quota(self, reservation: Reservation | None) -> None:
        starting = [*self._new_types, *(node.type for node in self.diff.reused if node.asleep and not node.is_prepaid)]
        if reservation:  # A Capacity Block is outside the quota, and any other reservation has been counted already.
            starting = [name for name in starting if name != reservation.instance_type]
        shortages = Problems()
        with optional(self.report, "The vCPU quota was not checked."):
            shortages += quotas.shortages(self.aws.brief, self.catalog, starting, spot=self._ec2.spot)
        shortages.raise_all()

    def _check_efa(self, spec: LaunchSpec) -> None:
        elastic_ips = max(map(spec.elastic_ips, spec.subnets))
        efa.check_permissions(self.aws, spec.tags if elastic_ips else None)
        shortage = None
        with optional(self.report, "The quota of Elastic IPs was not checked."):
            if elastic_ips:
                shortage = addresses.shortage(self.aws.brief, spec.run.run, Owner.parse(spec.run.owner), elastic_ips)
        if shortage:
            raise shortage

    def _find_prices(
        self, types: Sequence[InstanceType], candidates: Sequence[Subnet] | None, reservation: Reservation | None
    ) -> Prices:
        prepaid = {reservation.instance_type} if reservation and reservation.is_block else set()
        dedicated = {reservation.instance_type} if reservation and reservation.tenancy == "dedicated" else set()
        names = {found.name for found in types} - prepaid
        names |= {node.type for node in self.diff.existing if node.hourly_cost is None}
        aws = self.aws.brief if self.settings.limits.max_hourly_cost is None else self.aws
        if names and candidates:
            with optional(self.report, "The price is not known."):
                zones = [subnet.zone for subnet in candidates]
                return look_up_prices(aws, sorted(names), zones, spot=self._ec2.spot, dedicated=dedicated)
        return {}


def _side_by_side(problems: Problems, *checks: Callable[[], Any]) -> list[Any]:
    """Run the checks at once and return their values. One that fails gives None, and adds to `problems`."""
    return try_all(lambda check: check(), checks, problems)


def _option_problems(settings: Ec2Settings) -> Iterator[str]:
    if settings.spot and settings.capacity_reservation:
        yield "Spot instances cannot use a capacity reservation. Leave out one of the two."
    if len(settings.security_group) > MAX_USER_GROUPS:
        yield f"There can be at most {MAX_USER_GROUPS} security groups."
    if len(settings.tags) > MAX_TAGS:
        yield f"There can be at most {MAX_TAGS} tags."
    for key, value in settings.tags:
        if key.lower().startswith(("aws:", "launcher:")) or not 0 < len(key) < 128 or len(value) > 256:
            yield (
                f"The tag {key} cannot be used: a key has 1 to 127 characters and does not start with aws: or "
                "launcher:, and a value has at most 256."
            )


def _hardware_problems(settings: Ec2Settings, types: Sequence[InstanceType], image: dict[str, Any]) -> Iterator[str]:
    for found in types:
        if settings.spot and not found.can_spot:
            yield f"{found.name} is not sold as spot. Choose another type, or leave out --spot."
        if settings.placement_group is True and not found.can_cluster:
            yield f"{found.name} cannot join a placement group. Change it, or leave out --placement_group."
        if image.get("Architecture") not in (None, *found.architectures):
            yield (
                f"The image {image['ImageId']} is for {image['Architecture']}, but {found.name} is "
                f"{' or '.join(found.architectures)}. Change the image or the type."
            )
    for disk in image.get("BlockDeviceMappings", []):
        size = disk.get("Ebs", {}).get("VolumeSize", 0)
        if settings.disk_gb and disk["DeviceName"] == image.get("RootDeviceName") and settings.disk_gb < size:
            yield f"The image {image['ImageId']} needs a disk of {size} GB. Raise --disk_gb."


def _within_cost_limit(spec: LaunchSpec, limit: float | None, *, needs_price: bool) -> LaunchSpec:
    """Return the spec with the subnets that the limit allows, the cheapest first.

    After another problem a missing price is not worth reporting, because a wrong instance type has none either.
    """
    known = {subnet: spec.hourly_cost(subnet) for subnet in spec.subnets}
    costs = {subnet: math.inf if cost is None else cost for subnet, cost in known.items()}
    cheapest_first = sorted(costs, key=costs.__getitem__)
    if limit is None or not costs:
        return replace(spec, subnets=cheapest_first)
    lowest = min(costs.values())
    if lowest == math.inf and needs_price:
        raise SettingsError(
            f"--max_hourly_cost={limit:g} cannot be checked, because the price is not known.\n"
            "Try again once prices can be looked up, or leave out the limit."
        )
    if limit < lowest < math.inf:
        raise SettingsError(
            f"The run would cost {dollars(lowest)} an hour, above --max_hourly_cost={limit:g}.\n"
            "Launch fewer or cheaper nodes, or raise the limit."
        )
    return replace(spec, subnets=[subnet for subnet in cheapest_first if costs[subnet] <= limit])
