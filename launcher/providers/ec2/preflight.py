"""Everything that can be checked before spending. The checks run side by side, and all problems are raised at once."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.concurrency import in_parallel
from launcher.errors import CloudError, LauncherError, Problems, SettingsError
from launcher.events import Listener
from launcher.providers.ec2 import firewall, groups, images, key_pairs, quotas, subnets
from launcher.providers.ec2.api import Aws, optional
from launcher.providers.ec2.catalog import Catalog, InstanceType, type_name
from launcher.providers.ec2.instances import exactly
from launcher.providers.ec2.launch_spec import LaunchSpec
from launcher.providers.ec2.node_diff import NodeDiff
from launcher.providers.ec2.prices import Prices, look_up_prices
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.ec2.subnets import Reservation, Subnet
from launcher.remote.ssh.keys import Identity
from launcher.settings.groups import Settings
from launcher.types import dollars, plural

MOST_TAGS = 40
"""EC2 allows 50, and some are ours."""


class Ec2Preflight:
    """A step whose input is missing is skipped: the problem with that input has been noted."""

    def __init__(
        self, aws: Aws, settings: Settings, catalog: Catalog, reach: SshAccess, roster: NodeDiff, report: Listener
    ) -> None:
        self._aws = aws
        self._all = settings
        self._settings = settings.of(Ec2Settings)
        self._catalog = catalog
        self._reach = reach
        self._roster = roster
        self._report = report
        self._problems = Problems()
        self._new = [type_name(settings.of(Ec2Settings), name) for name in roster.missing]
        self._key_name = settings.of(Ec2Settings).key_name or (roster.model.key_name if roster.model else None)
        self._identity: Identity | None = None
        self._types: list[InstanceType] = []
        self._image: dict[str, Any] = {}
        self._is_bare = False
        self._reservation: Reservation | None = None
        self._sites: list[Subnet] = []
        self._user_groups: list[str] = []
        self._sources: list[str] = []
        self._asks_for_public_address = False
        self._prices: Prices = {}

    def blueprint(self, user_data: str) -> LaunchSpec:
        self._run(self._check_options, self._find_key, self._find_image, self._find_types, self._find_reservation)
        self._run(self._check_image, self._check_placement, self._find_sites)
        self._run(self._find_way_in, self._check_quota, self._find_prices)
        blueprint = LaunchSpec(
            run=self._all.run,
            settings=self._settings,
            roster=self._roster,
            sites=self._sites,
            image=self._image,
            setup_for={each.name: each.accelerator for each in self._types if self._is_bare},
            key_name=self._key_name,
            user_groups=self._user_groups,
            ssh_sources=self._sources,
            asks_for_public_address=self._asks_for_public_address,
            reservation=self._reservation,
            prices=self._prices,
            user_data=user_data,
        )
        with self._problems.noted():
            blueprint = replace(blueprint, sites=self._affordable_sites(blueprint))
        self._problems.raise_all()
        return blueprint

    def _run(self, *steps: Callable[[], None]) -> None:
        def problems_of(step: Callable[[], None]) -> list[LauncherError]:
            problems = Problems()
            with problems.noted():
                step()
            return problems

        self._problems += [problem for found in in_parallel(problems_of, steps) for problem in found]

    def _refuse(self, message: str) -> None:
        self._problems.append(SettingsError(message))

    def _check_options(self) -> None:
        settings = self._settings
        if settings.spot and settings.capacity_reservation:
            self._refuse("Spot instances cannot use a capacity reservation. Leave out one of the two.")
        if len(settings.tags) > MOST_TAGS:
            self._refuse(f"There can be at most {MOST_TAGS} tags.")
        for key, value in settings.tags:
            if key.lower().startswith(("aws:", "launcher:")) or not 0 < len(key) < 128 or len(value) > 256:
                self._refuse(
                    f"The tag {key} cannot be used: a key has 1 to 127 characters and does not start with aws: or "
                    "launcher:, and a value has at most 256."
                )
        with self._problems.noted():
            firewall.parse_sources(self._reach.access.ssh_from)
        self._roster.check_reusable(settings)

    def _find_key(self) -> None:
        if self._key_name:
            self._identity = self._reach.identity(self._key_name, must_exist=bool(self._new))
        else:
            self._identity = key_pairs.identity_to_import(self._reach.access)

    def _find_image(self) -> None:
        if not self._new:
            return
        model = self._roster.model
        ami, self._is_bare = (model.image, bool(model.setup_for)) if model else (self._settings.ami, False)
        if not ami:
            kind = self._catalog.require(self._settings.worker_type)
            built = images.newest_built(self._aws, kind, self._all.of(RecipeSettings))
            ami, self._is_bare = (
                built.id if built else images.base_image(self._aws, kind, self._all.of(RecipeSettings)),
                not built,
            )
        self._image = self._catalog.image(ami)

    def _find_types(self) -> None:
        for name in dict.fromkeys(self._new):
            with self._problems.noted():
                self._types.append(self._catalog.require(name))
        for each in self._types:
            if self._settings.spot and not each.can_spot:
                self._refuse(f"{each.name} is not sold as spot. Choose another type, or leave out --spot.")

    def _find_reservation(self) -> None:
        if self._new and (name := self._settings.capacity_reservation):
            self._reservation = found = subnets.find_reservation(self._aws, name)
            if found.instance_type not in (self._settings.worker_type, self._settings.ps_type):
                self._refuse(f"The reservation {name} is for {found.instance_type}. Give that as --worker_type.")
            if (needed := self._new.count(found.instance_type)) > found.available:
                self._refuse(
                    f"The reservation {name} has room for {plural(found.available, 'instance')}, not {needed}."
                )

    def _check_image(self) -> None:
        image, wanted = self._image, self._settings.disk_gb
        for each in self._types:
            if image.get("Architecture") not in (None, *each.architectures):
                self._refuse(
                    f"The image {image['ImageId']} is for {image['Architecture']}, but {each.name} is "
                    f"{' or '.join(each.architectures)}. Change the image or the type."
                )
        for disk in image.get("BlockDeviceMappings", []):
            size = disk.get("Ebs", {}).get("VolumeSize", 0)
            if wanted and disk["DeviceName"] == image.get("RootDeviceName") and wanted < size:
                self._refuse(f"The image {image['ImageId']} needs a disk of {size} GB. Raise --disk_gb.")

    def _check_placement(self) -> None:
        if not (self._new and (asked := self._settings.placement_group)):
            return
        if asked is not True and not groups.find_placement_groups(self._aws, exactly("group-name", asked)):
            self._refuse(
                f"There is no placement group {asked} in {self._aws.region}. --placement_group alone makes one."
            )
        for each in self._types:
            if asked is True and not each.can_cluster:
                self._refuse(f"{each.name} cannot join a placement group. Change it, or leave out --placement_group.")

    def _find_sites(self) -> None:
        model, zone = self._roster.model, self._settings.zone
        if self._reservation and zone not in (None, self._reservation.zone):
            self._refuse(f"The reservation {self._reservation.id} is in {self._reservation.zone}, not {zone}.")
        zone = self._reservation.zone if self._reservation else None if model else zone
        subnet = model.subnet if model else self._settings.subnet
        self._sites = subnets.find_sites(self._aws, subnet, zone, [each.name for each in self._types])

    def _find_way_in(self) -> None:
        if not self._sites:
            return
        first, model, reach = self._sites[0], self._roster.model, self._reach
        group = None
        if name := self._settings.security_group:
            group = firewall.find_user_group(self._aws, name, first.vpc)
            self._user_groups = [group["GroupId"]]
            firewall.warn_of_open_task_ports(group, self._report)
        elif model and self._new:
            own = groups.find_named(self._aws, groups.group_name(self._all.run), first.vpc) or {}
            self._user_groups = [each for each in model.security_groups if each != own.get("GroupId")]
        # With a group of the user's, the subnet decides about public addresses, as it does for their other instances.
        if self._new and not (self._user_groups or reach.is_private or reach.has_jump(first.sample_address)):
            self._asks_for_public_address = not all(each.gives_public_addresses for each in self._sites)
        if self._asks_for_public_address:
            self._check_gateway(first)
        is_public = not reach.is_private and (first.gives_public_addresses or self._asks_for_public_address)
        if self._new and (reach.access.ssh_from or not self._user_groups):
            self._sources = reach.sources(None if is_public else first.sample_address, self._identity)
        elif group and not reach.access.ssh_from:
            firewall.check_admits_ssh(group, reach.access.ssh_port, lambda: self._public_source(is_public))

    def _check_gateway(self, chosen: Subnet) -> None:
        with optional(self._report, "The subnet's routes were not checked."):
            if not subnets.has_internet_gateway(self._aws.brief, chosen):
                self._refuse(
                    f"The subnet {chosen.subnet} has no route to an internet gateway.\n"
                    "Reach its nodes with --jump_host, or with --private_ip from inside the network."
                )

    def _public_source(self, is_public: bool) -> str | None:
        with suppress(CloudError):
            return self._reach.sources(None, None)[0].removesuffix("/32") if is_public else None
        return None

    def _check_quota(self) -> None:
        starting = [*self._new, *(node.type for node in self._roster.reused if node.asleep)]
        # A reservation has been counted against the quota already.
        starting = [name for name in starting if not (self._reservation and name == self._reservation.instance_type)]
        with optional(self._report, "The vCPU quota was not checked."):
            self._problems += quotas.shortages(self._aws.brief, self._catalog, starting, spot=self._settings.spot)

    def _find_prices(self) -> None:
        types = {each.name for each in self._types} | {
            node.type for node in self._roster.existing if not node.hourly_cost
        }
        capped = self._all.limits.max_hourly_cost is not None
        if types and self._sites:
            with optional(self._report, "The price is not known."):
                zones = [each.zone for each in self._sites]
                aws = self._aws if capped else self._aws.brief
                self._prices = look_up_prices(aws, sorted(types), zones, spot=self._settings.spot)

    def _affordable_sites(self, blueprint: LaunchSpec) -> list[Subnet]:
        """The cheapest first."""
        costs = {each: blueprint.hourly_cost(each) for each in self._sites}
        sites = sorted(costs, key=lambda each: costs[each] or math.inf)
        limit = self._all.limits.max_hourly_cost
        if limit is None or not sites:
            return sites
        if (lowest := costs[sites[0]]) is None:
            if self._problems:  # A wrong type has no price either.
                return sites
            raise SettingsError(
                f"--max_hourly_cost={limit:g} cannot be checked, because the price is not known.\n"
                "Try again once AWS gives prices, or leave out the limit."
            )
        if lowest > limit:
            raise SettingsError(
                f"The run would cost {dollars(lowest)} an hour, above --max_hourly_cost={limit:g}.\n"
                "Launch fewer or cheaper nodes, or raise the limit."
            )
        return [each for each in sites if (costs[each] or math.inf) <= limit]
