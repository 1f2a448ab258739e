"""The Provider for EC2."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

from launcher.concurrency import Interrupt
from launcher.errors import CloudError, NodeLost, command_hint
from launcher.events import Alert, Event, Listener, Note
from launcher.providers.base import Acquired, Provider, ProviderPlan, node_names, reporting_created
from launcher.providers.ec2 import bandwidth, claim, groups, idle, instances, leftovers, recipe, termination
from launcher.providers.ec2.account import ambient_profile, find_caller
from launcher.providers.ec2.api import Aws, optional
from launcher.providers.ec2.capacity import Acquisition
from launcher.providers.ec2.catalog import Catalog, type_name
from launcher.providers.ec2.instances import exactly
from launcher.providers.ec2.launch_spec import LaunchSpec
from launcher.providers.ec2.node_diff import NodeDiff
from launcher.providers.ec2.owners import Owner, Ownership
from launcher.providers.ec2.preflight import Ec2Preflight
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.ec2.starting import Starter
from launcher.providers.idle import IdleSwitch, why_halted
from launcher.providers.shared_home import stored_launch
from launcher.remote.shell import Shell
from launcher.remote.ssh.host_keys import forget_host_key
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.state.job_record import JobRecord
from launcher.state.locations import Location
from launcher.state.result import JobResult
from launcher.types import Leftover, Node, Slot, dollars, plural


class Ec2Provider(Provider):
    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        self._ownership = Ownership(settings.run.owner, lambda: find_caller(self._steady).identity)
        super().__init__(settings, report, interrupt, began)
        self.owner = self._ownership.name
        self._switch = IdleSwitch(settings.limits, began, "spot" if settings.of(Ec2Settings).spot else "on-demand")
        self._planned_nodes: list[Node] = []
        """The run's nodes, stopped ones too, until they have been tagged with this launch's deadline."""
        self._blueprint: LaunchSpec | None = None
        self._ended: set[str] = set()
        """Listings may show these as running for a while yet."""
        self._created_earlier: set[str] = set()

    def location(self) -> Location:
        access = self._settings.access
        settings = {
            "provider": "ec2",
            "owner": self._settings.run.owner or self.owner,
            "region": self._steady.region,
            "profile": self._settings.aws.profile or ambient_profile(),
            **{
                name: value
                for name, value in asdict(access).items()
                if name not in ("ssh_key_passphrase", "address_service")
            },
            "ssh_key_path": access.ssh_key_path and str(Path(access.ssh_key_path).expanduser().absolute()),
        }
        return Location(description=f"in {self._steady.region}", settings=settings, region=self._steady.region)

    def owns_job(self, record: JobRecord, result: JobResult) -> bool:
        owner = Owner(self.owner, stored_launch(record).get("identity"))
        return super().owns_job(record, result) and self._ownership.owns(record.run, owner)

    def regions(self) -> list[str]:
        return sorted(each["RegionName"] for each in self._aws.listing("ec2:DescribeRegions", "Regions"))

    def gpus_per_worker(self) -> int:
        return self._catalog.require(self._settings.of(Ec2Settings).worker_type).gpus

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        settings, roster = self._settings.of(Ec2Settings), NodeDiff.of(self.own_nodes(), node_names(slots))
        self._switch.keep_deadline(node.deadline for node in roster.existing)
        self._switch.check_kept_deadline()
        self._planned_nodes = roster.existing
        blueprint = self._make_blueprint(roster, slots, self._report)
        site = blueprint.sites[0]
        remarks, ceiling = list(self._remarks(blueprint, slots)), None
        with optional(self._report, "The ceiling that the ps put on images/sec is not known."):
            ceiling = bandwidth.report_ceiling(self._catalog, settings.ps_type, slots, remarks.append)
        types = map(self._catalog.require, {type_name(settings, name) for name in node_names(slots)})
        key_name, own_group = blueprint.key_name or "<a key pair to be made>", f"<{groups.group_name(blueprint.run)}>"
        has_profile = settings.instance_profile or any(node.instance_profile for node in roster.existing)
        return ProviderPlan(
            slots=slots,
            reused=roster.reused,
            spare=roster.spare,
            hourly_cost=blueprint.hourly_cost(site),
            ps_ceiling=ceiling,
            baseline_gbit={each.name: each.baseline_gbit for each in types if each.baseline_gbit},
            requests=blueprint.requests(site, key_name=key_name, own_group=own_group, tags={})
            if roster.missing
            else [],
            remarks=remarks,
            identity=self._ownership.identity(self.run),
            no_s3_access=None if has_profile else "Give --instance_profile, with a role that may use the bucket.",
        )

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        slots = plan.slots
        names = node_names(slots)
        self._created_earlier.update(node.id for node in self._created())

        def list_roster() -> NodeDiff:
            listed = {node.id: node for node in self.own_nodes()}
            if doubtful := [node for node in kept if node.id not in listed or listed[node.id].asleep]:
                for loss in self.losses(doubtful).values():
                    raise loss
            kept_ids = {node.id for node in kept}
            return NodeDiff.of([*kept, *(node for node in listed.values() if node.id not in kept_ids)], names)

        wait_seconds = self._settings.limits.wait_for_capacity * 60
        if deadline := self._switch.limits.deadline:
            wait_seconds = min(wait_seconds, deadline - time.time())
        acquisition = Acquisition(
            aws=self._aws,
            starter=self._starter,
            reach=self._reach,
            report=self._report,
            job=job,
            deadline=deadline,
            timeout=self._settings.job.start_timeout,
            list_roster=list_roster,
            make_blueprint=partial(self._make_blueprint, slots=slots, report=_ignore),
            roll_back=lambda: self.release(self._created()),
        )
        with reporting_created(self._created):
            nodes = sorted(acquisition.run(wait_seconds), key=lambda node: names.index(node.name))
            return Acquired(nodes, self._created(), are_booting=True)

    def _created(self) -> list[Node]:
        return [node for node in self._starter.created() if node.id not in self._ended | self._created_earlier]

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        return self._starter.await_running(nodes, self._settings.job.start_timeout)

    def assign(self, nodes: Sequence[Node], job: str) -> None:
        if ids := [node.id for node in nodes if node.job != job]:
            with suppress(CloudError):  # It only helps other computers to find the job.
                groups.set_tags(self._aws.brief, ids, {instances.JOB: job})

    def set_limits(self, shells: Sequence[Shell]) -> None:
        idle.set_limits(shells, self._switch, self._report, self._interrupt)
        nodes = [*self._planned_nodes, *(shell.node for shell in shells)]
        self._planned_nodes = []
        idle.tag_deadline(self._aws, nodes, self._switch.limits.deadline)

    def diagnose(self, shell: Shell) -> NodeLost | None:
        return why_halted(shell, idle.SWITCH_FOLDER) if shell.node.spot else None

    def setup_script(self, node: Node) -> str | None:
        return node.setup_for and recipe.setup_script(self._settings.of(RecipeSettings), node.setup_for)

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        filters = [exactly("instance-state-name", "pending", "running", "stopping", "stopped")]
        if run:
            filters.append(exactly(f"tag:{instances.RUN}", run))
        filters.append(exactly("key-name", key_name) if key_name else exactly("tag-key", instances.RUN))
        found = (node for node in instances.describe(self._steady, *filters) if node.id not in self._ended)
        matching = [node for node in found if run in (None, node.run) and key_name in (None, node.key_name)]
        return self._ownership.labelled(matching, run)

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        self._switch.keep_deadline(node.deadline for node in nodes)  # For the replacements in an attached job.
        gone = [node for node in instances.refreshed(self._aws, nodes).values() if not node.bills]
        self._ended.update(node.id for node in gone if node.ended)
        return {node.id: instances.lost(node) for node in gone}

    def release(self, nodes: Sequence[Node]) -> None:
        ended, error = termination.terminate(self._steady, nodes, self._report) if nodes else (set(), None)
        self._ended |= ended
        for node_id in ended:
            forget_host_key(node_id)
        if error:
            raise error

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        return termination.still_running(nodes)

    def leftovers(self, run: str | None) -> list[Leftover]:
        return [
            Leftover(name, self._ownership.label(name, owner) or None, groups.describe(group))
            for (name, owner), made in groups.groups_by_run(self._steady, run).items()
            for group in made
        ]

    def tidy(self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool) -> list[str]:
        def is_wanted(name: str, whose: Owner, made: Sequence[groups.Group]) -> bool:
            key_names = [instances.tags_of(group).get(instances.KEY_NAME) for group in made]
            is_launching = any(claim.is_foreign_claim(self._steady, group, self._starter.launch) for group in made)
            if key_name not in (None, *key_names) or (spare_launches and is_launching):
                return False
            return owner is None or self._ownership.may_tidy(name, whose)

        def has_nodes(name: str, whose: Owner) -> bool:
            return any(Owner.of(node) == whose for node in self.nodes(run=name))

        return leftovers.remove(self._steady, run, is_wanted, has_nodes, self._report)

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        return self._reach.shell(node)

    def _remarks(self, blueprint: LaunchSpec, slots: Sequence[Slot]) -> Iterator[Event]:
        settings, roster, site = self._settings.of(Ec2Settings), blueprint.roster, blueprint.sites[0]
        if (cost := blueprint.hourly_cost(site)) is not None:
            market = f"at today's spot prices in {site.zone}" if settings.spot else "on demand"
            yield Note(f"The run's instances cost {dollars(cost)} an hour {market}.")
        if not roster.existing and (namesakes := self._ownership.namesakes(self.run)):
            yield Alert(
                f"A run {self.run} of another AWS identity exists, and is left alone. "
                f"If it is yours, reach it with --owner={namesakes[0]}"
            )
        if spare := [node for node in roster.spare if node.bills]:
            yield Alert(f"Not used by this job, and still billing: {plural(len(spare), 'more node')} of the run.")
        if blueprint.setup_for and any(slot.needs_tensorflow for slot in slots):
            yield Alert(
                f"Each new node boots the bare image {blueprint.image['ImageId']} and then installs TensorFlow.\n"
                f"An image makes this faster: {command_hint('ami', 'build', f'--worker_type={settings.worker_type}')}"
            )
        elif roster.missing and not (settings.ami or roster.model or blueprint.setup_for):
            yield Note(
                f"Using {blueprint.image['ImageId']}, the newest image from `ami build` for {settings.worker_type}."
            )
        is_ready_made = settings.ami or (roster.model and not roster.model.setup_for)
        if is_ready_made and (unused := list(changed_settings(self._settings.of(RecipeSettings)))):
            yield Alert(f"Ignored, because the nodes' image is given: {', '.join(unused)}")
        yield from self._switch.remarks()
        if settings.spot:
            yield Alert("A spot node can end at any time, and output that has not been fetched dies with it.")
        unapplied = [name for name in changed_settings(settings) if name in ("disk_gb", "tags", "capacity_reservation")]
        if roster.reused and unapplied:
            yield Note(f"Nodes that exist already are not given {' or '.join(unapplied)}.")

    def _make_blueprint(self, roster: NodeDiff, slots: Sequence[Slot], report: Listener) -> LaunchSpec:
        if not (self._blueprint and self._blueprint.roster.has_same_nodes(roster)):
            owner = self._ownership.for_new_nodes(self.run, roster.existing)
            settings = self._settings.replace(owner=str(owner))
            checks = Ec2Preflight(self._aws, settings, self._catalog, self._reach, roster, report)
            user_data = idle.user_data(self._switch.limits, self._settings.access.ssh_user)
            self._blueprint = replace(checks.blueprint(user_data), slots=slots)
        return self._blueprint

    @cached_property
    def _steady(self) -> Aws:
        return Aws.connect(self._settings.of(Ec2Settings))

    @cached_property
    def _aws(self) -> Aws:
        return replace(self._steady, interrupt=self._interrupt)

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self._aws)

    @cached_property
    def _reach(self) -> SshAccess:
        return SshAccess(
            self._steady, self._settings.access, self._settings.job.start_timeout, self._report, self._interrupt
        )

    @cached_property
    def _starter(self) -> Starter:
        return Starter(self._aws, self._steady, self._report, self._ended)


def _ignore(event: Event) -> None:
    """The plan has said all that there is to say."""
