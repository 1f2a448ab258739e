"""The Provider for EC2."""

import math
import secrets
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import CloudError, NodeLost, command_hint
from launcher.events import Alert, Event, Listener, Note
from launcher.providers.base import Acquired, Provider, ProviderPlan, node_names, reporting_created
from launcher.providers.ec2 import (
    addresses,
    disks,
    efa,
    file_systems,
    gpu_checks,
    groups,
    instances,
    recipe,
    reservations,
)
from launcher.providers.ec2.account import ambient_profile, find_caller
from launcher.providers.ec2.acquisition import Acquisition, await_running
from launcher.providers.ec2.api import Aws, optional
from launcher.providers.ec2.catalog import Catalog, ps_ceiling, type_name
from launcher.providers.ec2.instances import Instance, exactly
from launcher.providers.ec2.launch_spec import LaunchSpec, NodeDiff
from launcher.providers.ec2.leftovers import Leftovers
from launcher.providers.ec2.owners import Owner, Ownership
from launcher.providers.ec2.preflight import Ec2Preflight
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.idle import IdleSwitch, why_halted
from launcher.providers.shared_home import stored_launch
from launcher.remote.shell import Shell
from launcher.remote.ssh.host_keys import forget_host_key
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.settings.volumes import Volume
from launcher.state.job_record import JobRecord
from launcher.state.locations import Location
from launcher.state.result import JobResult
from launcher.types import Framework, Leftover, Node, Slot, dollars, plural

SWITCH_FOLDER = "/run/launcher-idle-switch"


@dataclass(frozen=True, kw_only=True)
class Ec2Plan(ProviderPlan):
    launch_spec: LaunchSpec = field(repr=False)


class Ec2Provider(Provider):
    replaces_nodes = True
    _released: ClassVar[set[str]] = set()
    """The instances that this process has terminated. A stale listing must not pass them on to the next candidate."""

    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        super().__init__(settings, report, interrupt, began)
        self._ec2 = settings.of(Ec2Settings)
        self._ownership = Ownership(settings.run.owner, lambda: find_caller(self._aws.uninterruptible).identity)
        self.owner = self._ownership.name
        self._switch = IdleSwitch(settings.limits, began, "spot" if self._ec2.spot else "on-demand")
        self._claim_holder = secrets.token_hex(8)
        self._block: str | None = None
        """The Capacity Block of the run's nodes. New nodes go there too, and never to on-demand prices unasked."""
        self._ended: set[str] = set()
        """The ids of instances that have ended. Listings may show them as running for a while yet."""

    def location(self) -> Location:
        access, region = asdict(self._ssh.access), self._aws.region
        del access["ssh_key_passphrase"], access["address_service"]
        if access["ssh_key_path"]:
            access["ssh_key_path"] = str(Path(access["ssh_key_path"]).expanduser().absolute())
        owner, profile = self._settings.run.owner or self.owner, self._ec2.profile or ambient_profile()
        settings = {"provider": "ec2", "owner": owner, "region": region, "profile": profile, **access}
        return Location(description=f"in {region}", settings=settings, region=region)

    def owns_job(self, record: JobRecord, result: JobResult) -> bool:
        owner = Owner(self.owner, stored_launch(record).get("identity"))
        return super().owns_job(record, result) and self._ownership.owns(record.run, owner)

    def gpus_per_worker(self) -> int:
        return self._catalog.require(self._ec2.worker_type).gpus

    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        names = node_names(slots)
        diff = NodeDiff.of(self.own_nodes(), names)
        self._switch.keep_deadline(node.deadline for node in diff.existing)
        self._switch.check_kept_deadline()
        spec = self._launch_spec(slots, self._report, diff)
        remarks, ceiling = list(self._remarks(spec)), None
        with optional(self._report, "The ceiling that the ps put on images/sec is not known."):
            if found := ps_ceiling(self._catalog, self._ec2.ps_type, slots):
                ceiling, remark = found
                remarks.append(remark)
        requests = []
        if diff.missing:
            key_name = spec.key_name or "<a key pair to be made>"
            requests = spec.requests(spec.subnets[0], key_name, f"<{groups.group_name(spec.run)}>", tags={})
        types = map(self._catalog.require, {type_name(self._ec2, name) for name in names})
        has_profile = self._ec2.instance_profile or any(node.instance_profile for node in diff.existing)
        return Ec2Plan(
            slots=slots,
            reused=list(diff.reused),
            spare=list(diff.spare),
            hourly_cost=spec.hourly_cost(spec.subnets[0]),
            ps_ceiling=ceiling,
            baseline_gbit={used.name: used.baseline_gbit for used in types if used.baseline_gbit},
            requests=requests,
            remarks=remarks,
            identity=self._ownership.identity(self.run),
            no_s3_access=None if has_profile else "Give --instance_profile, with a role that may use the bucket.",
            launch_spec=spec,
        )

    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        deadline = self._switch.limits.deadline
        tags = {instances.LAUNCH: secrets.token_hex(8), instances.DEADLINE: str(deadline)}
        if job:
            tags[instances.JOB] = job
        acquisition = Acquisition(
            provider=self,
            aws=self._aws,
            ssh=self._ssh,
            report=self._report,
            claim_holder=self._claim_holder,
            names=node_names(plan.slots),
            kept=kept,
            tags=tags,
            deadline=deadline or math.inf,
            ended=self._ended,
            spec=plan.launch_spec if isinstance(plan, Ec2Plan) else None,
            make_spec=partial(self._launch_spec, plan.slots, lambda event: None),  # The plan has reported it all.
        )
        with reporting_created(acquisition.created):
            nodes = acquisition.run(self._settings.limits.wait_for_capacity * 60, may_wait=plan.may_wait)
            return Acquired(nodes, acquisition.created(), are_booting=True)

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        running = await_running(self._aws, nodes, self._settings.job.start_timeout, self._report)
        return addresses.complete(self._aws, running, self._claim_holder, dict(self._ec2.tags), self._report)

    def assign(self, nodes: Sequence[Node], job: str) -> None:
        if ids := [node.id for node in nodes if node.job != job]:
            with suppress(CloudError):  # It only helps other computers to find the job.
                groups.set_tags(self._aws.brief, ids, {instances.JOB: job})

    def set_limits(self, shells: Sequence[Shell], spare: Sequence[Node] = ()) -> None:
        switch = self._switch
        self._note_block([shell.node for shell in shells])
        self._stop_before_block_ends()
        switch.read_deadlines([shell for shell in shells if Instance.of(shell.node).deadline is None], self._interrupt)
        armed = in_parallel(switch.write, shells, fail_fast=self._interrupt)
        unarmed = [shell.node for shell, answer in zip(shells, armed, strict=True) if not answer]
        if unarmed and (switch.limits.idle_seconds or switch.block_limits.deadline):
            text = (
                f"WARNING: THE IDLE SWITCH IS NOT ARMED on {plural(len(unarmed), 'node')}, such as {unarmed[0].name}. "
                "The image does not run user data, or the node was launched without the switch.\n"
                "--idle_minutes and --max_hours will NOT power them off. They bill until you end them: "
                f"{command_hint('terminate', f'--run={unarmed[0].run}')}"
            )
            self._report(Alert(text))
        # A later launch can read a tag also while the nodes are stopped.
        nodes = [*spare, *(shell.node for shell in shells)]
        if outdated := {node.id for node in nodes if Instance.of(node).deadline != switch.limits.deadline}:
            groups.set_tags(self._aws, list(outdated), {instances.DEADLINE: str(switch.limits.deadline)})

    def diagnose(self, shell: Shell) -> NodeLost | None:
        return why_halted(shell, SWITCH_FOLDER) if shell.node.spot or shell.node.is_prepaid else None

    def setup_script(self, node: Node, framework: Framework = "TensorFlow") -> str | None:
        accelerator = Instance.of(node).setup_for
        return accelerator and recipe.setup_script(self._settings.of(RecipeSettings), accelerator, framework)

    def asks_for_setup(self) -> bool:
        return any(name != "base_ami" for name in changed_settings(self._settings.of(RecipeSettings)))

    def mount_sources(self, volume: Volume, nodes: Sequence[Node]) -> dict[str, str]:
        return file_systems.mount_sources(self._aws, volume, nodes)

    def instance_store_script(self, node: Node) -> str | None:
        return disks.instance_store_script() if self._catalog.require(node.type).instance_store_gb else None

    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        filters = [exactly("instance-state-name", "pending", "running", "stopping", "stopped")]
        if run:
            filters.append(exactly(f"tag:{instances.RUN}", run))
        filters.append(exactly("key-name", key_name) if key_name else exactly("tag-key", instances.RUN))
        listed = instances.describe(self._aws.uninterruptible, *filters)
        found = [node for node in listed if node.id not in self._ended and node.id not in self._released]
        matching = [node for node in found if run in (None, node.run) and key_name in (None, node.key_name)]
        return self._ownership.labelled(matching, run)

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        self._switch.keep_deadline(Instance.of(node).deadline for node in nodes)  # For an attached job's replacements.
        gone = [node for node in instances.refreshed(self._aws, nodes).values() if not node.bills]
        self._note_block(gone)
        self._ended.update(node.id for node in gone if node.ended)
        return {node.id: instances.lost(node) for node in gone}

    def release(self, nodes: Sequence[Node]) -> None:
        if not nodes:
            return
        problems = instances.terminate(self._aws.uninterruptible, nodes, self._report)
        ended = {node.id for node in nodes} - problems.keys()
        self._ended |= ended
        self._released.update(ended)
        for node_id in ended:
            forget_host_key(node_id)
        if alive := [node for node in nodes if node.id in problems]:
            raise CloudError("\n".join([*dict.fromkeys(problems.values()), self.how_to_end(alive)]))

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        region = f"--region={nodes[0].region}"
        ours = sorted({(node.run, str(Owner.of(node))) for node in nodes if node.run and node.owner})
        commands = [command_hint("terminate", f"--run={run}", f"--owner={owner}", region) for run, owner in ours]
        commands.append(_terminate_command(nodes))
        names = ", ".join(f"{node.id} ({node.name})" for node in nodes)
        return f"These may still be running: {names}\nTo end them: " + "\nor: ".join(commands)

    def how_to_replace(self, nodes: Sequence[Node]) -> str:
        names = ", ".join(node.name for node in nodes)
        return f"The next launch replaces {names} once you have run: {_terminate_command(nodes)}"

    def leftovers(self, run: str | None) -> list[Leftover]:
        return self._leftovers.find(run)

    def remove_leftovers(
        self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool
    ) -> list[str]:
        return self._leftovers.remove(run, key_name, owner, spare_launches=spare_launches)

    def finish_removals(self) -> None:
        self._leftovers.remove_deferred()

    def shell(self, node: Node, gpus: int = 0) -> Shell:
        return self._ssh.shell(Instance.of(node))

    def _launch_spec(self, slots: Sequence[Slot], report: Listener, diff: NodeDiff) -> LaunchSpec:
        self._note_block(diff.reused)
        self._stop_before_block_ends()
        owner = str(self._ownership.for_new_nodes(self.run, diff.existing))
        reservation = self._ec2.capacity_reservation or self._block
        settings = self._settings.replace(owner=owner, capacity_reservation=reservation)
        preflight = Ec2Preflight(self._aws, settings, self._catalog, self._ssh, diff, report)
        return preflight.launch_spec(slots, self._switch)

    def _note_block(self, nodes: Sequence[Node]) -> None:
        blocks = (Instance.of(node).reservation for node in nodes if node.is_prepaid)
        self._block = next(filter(None, blocks), self._block)

    def _stop_before_block_ends(self) -> None:
        """Ask for the end at every launch, and keep it out of the run's deadline, because a block can be extended."""
        if self._block:
            self._switch.stop_by(reservations.find(self._aws, self._block).cutoff)

    def _remarks(self, spec: LaunchSpec) -> Iterator[Event]:
        settings, diff = self._ec2, spec.diff
        if cost := spec.hourly_cost(spec.subnets[0]):
            market = f"at today's spot prices in {spec.subnets[0].zone}" if settings.spot else "on demand"
            yield Note(f"The run's instances cost {dollars(cost)} an hour {market}.")
        if not diff.existing and (others := self._ownership.others_with_same_name(self.run)):
            yield Alert(
                f"A run {self.run} of another AWS identity exists, and is left alone. "
                f"If it is yours, reach it with --owner={others[0]}"
            )
        if spare := [node for node in diff.spare if node.bills]:
            yield Alert(f"Not used by this job, and still billing: {plural(len(spare), 'more node')} of the run.")
        if spec.setup_for and any(slot.needs_image_setup for slot in spec.slots):
            region = [f"--region={settings.region}"] if settings.region else []
            framework = spec.slots[0].framework
            flags = [*recipe.build_flags(framework), f"--worker_type={settings.worker_type}", *region]
            yield Alert(
                f"Each new node boots the bare image {spec.image['ImageId']} and then installs {framework}.\n"
                f"An image makes this faster: {command_hint('ami', 'build', *flags)}"
            )
        elif diff.missing and not (settings.ami or diff.template or spec.setup_for):
            yield Note(f"Using {spec.image['ImageId']}, the newest image from `ami build` for {settings.worker_type}.")
        is_ready_made = settings.ami or (diff.template and not diff.template.setup_for)
        if is_ready_made and (unused := list(changed_settings(self._settings.of(RecipeSettings)))):
            yield Alert(f"Ignored, because the nodes' image is given: {', '.join(unused)}")
        yield from gpu_checks.remarks(self._catalog.require(settings.worker_type), spec.known_image, spec.slots)
        if efa.can_use(spec.slots) and settings.efa is not False:
            interfaces = diff.workers[0].efa_interfaces if diff.workers else efa.count(spec.efa_layout)
            yield from efa.remarks(self._catalog.require(settings.worker_type), interfaces, self.run)
        if elastic_ips := spec.elastic_ips(spec.subnets[0]):
            yield Note(f"The launch allocates {plural(elastic_ips, 'Elastic IP')}, billed until the run is ended.")
        if spec.root_speed:
            yield spec.root_speed.remark()
        yield from disks.slow_disk_alerts(self._settings, self._catalog.require(settings.worker_type), diff.reused)
        if spec.reservation:
            yield from reservations.remarks(spec.reservation)
        yield from self._switch.remarks()
        if settings.spot:
            yield Alert("A spot node can end at any time, and output that has not been fetched dies with it.")
        unapplied = [name for name in changed_settings(settings) if name in ("disk_gb", "tags")]
        if settings.capacity_reservation not in (None, *(node.reservation for node in diff.reused)):
            unapplied.append("capacity_reservation")
        if diff.reused and unapplied:
            yield Note(f"Nodes that exist already are not given {' or '.join(unapplied)}.")

    @cached_property
    def _aws(self) -> Aws:
        account = "AWS", self._ec2.region, self._ec2.profile
        return replace(
            self.lookups.get(account, partial(Aws.connect, self._ec2, self._interrupt)), lookups=self.lookups
        )

    @cached_property
    def _catalog(self) -> Catalog:
        return Catalog(self._aws)

    @cached_property
    def _leftovers(self) -> Leftovers:
        return Leftovers(self, self._aws.uninterruptible, self._ownership, self._claim_holder, self._report)

    @cached_property
    def _ssh(self) -> SshAccess:
        access, timeout = self._settings.access, self._settings.job.start_timeout
        question = "SSH", self._aws.session, self._settings.run.owner, self.run, access, timeout
        return self.lookups.get(
            question, lambda: SshAccess(self._aws, access, timeout, self._report, self._ec2.profile)
        )


def _terminate_command(nodes: Sequence[Node]) -> str:
    ids = [node.id for node in nodes]
    return shlex.join(["aws", "ec2", "terminate-instances", f"--region={nodes[0].region}", "--instance-ids", *ids])
