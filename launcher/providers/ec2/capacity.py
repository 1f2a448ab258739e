"""Get a job's nodes: zone by zone, and for as long as the user will wait."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import tenacity

from launcher.concurrency import poll, retrying
from launcher.events import Alert, Listener, Note, Phase
from launcher.providers.ec2 import groups, instances, key_pairs
from launcher.providers.ec2.api import CONSISTENCY_SECONDS, Aws
from launcher.providers.ec2.claim import claimed
from launcher.providers.ec2.launch_spec import LaunchSpec
from launcher.providers.ec2.node_diff import NodeDiff
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.ec2.starting import NoCapacity, Starter
from launcher.providers.ec2.subnets import Subnet
from launcher.types import Node, plural

LONGEST_PAUSE_SECONDS = 30


class _RunChanged(Exception):
    """Its nodes are no longer those that the blueprint was made for."""


@dataclass(kw_only=True)
class Acquisition:
    aws: Aws
    starter: Starter
    reach: SshAccess
    report: Listener
    job: str | None
    deadline: int
    timeout: float
    list_roster: Callable[[], NodeDiff]
    make_blueprint: Callable[[NodeDiff], LaunchSpec]
    roll_back: Callable[[], None]
    """Ends the nodes that this acquisition has created."""

    def run(self, wait_seconds: float) -> list[Node]:
        def announce(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                until = datetime.fromtimestamp(time.time() + wait_seconds - (state.seconds_since_start or 0))
                self.report(Alert(f"{state.outcome.exception()}\nTrying again until {until:%H:%M}."))
            self.report(Phase("Waiting for capacity"))

        rules = {
            "retry": tenacity.retry_if_exception_type(NoCapacity),
            "wait": tenacity.wait_exponential(max=LONGEST_PAUSE_SECONDS),
            "before_sleep": announce,
        }
        rounds = retrying(wait_seconds, self.aws.interrupt, longest_pause=math.inf, **rules)
        replan = retrying(
            math.inf, self.aws.interrupt, longest_pause=3, retry=tenacity.retry_if_exception_type(_RunChanged)
        )
        try:
            nodes: list[Node] = rounds(replan, self._try_each_site)
        except NoCapacity as error:
            wait = "a longer --wait_for_capacity" if wait_seconds else "--wait_for_capacity=MINUTES"
            raise NoCapacity(f"{error}\nTry {wait}, other instance types or another --region.") from error
        return nodes

    def _try_each_site(self) -> list[Node]:
        roster = self.list_roster()
        if not roster.missing:
            return self.starter.await_running(roster.reused, self.timeout)
        blueprint = self.make_blueprint(roster)
        refusals = []
        for site in blueprint.sites:
            try:
                return self.starter.await_running([*roster.reused, *self._create(blueprint, site)], self.timeout)
            except NoCapacity as error:
                refusals.append(f"  {site.zone}: {error}")
                self.report(Note(f"No capacity in {site.zone}."))
                self.roll_back()
        pinned = f", where the run's other {plural(len(roster.existing), 'node')} hold it" if roster.existing else ""
        raise NoCapacity(
            "\n".join([f"There is no capacity in {'this' if pinned else 'any usable'} zone{pinned}:", *refusals])
        )

    def _create(self, blueprint: LaunchSpec, site: Subnet) -> list[Node]:
        aws, run = self.aws, blueprint.run
        self._check_interrupt()
        key_name = blueprint.key_name or key_pairs.import_key_pair(aws, self.reach.access)
        tags = blueprint.group_tags(key_name)
        with claimed(aws, run, site.vpc, self.starter.launch, tags, self.report):
            if not self.list_roster().has_same_nodes(blueprint.roster):
                raise _RunChanged
            self.report(Phase(f"Requesting {plural(len(blueprint.roster.missing), 'instance')} in {site.zone}"))
            group = groups.ensure_group(aws, run, site.vpc, tags)
            if blueprint.ssh_sources:
                self.reach.admit(run.run, run.owner, group, blueprint.ssh_sources)
            if (placement := blueprint.placement_group(site)) == groups.placement_name(run, site.zone):
                groups.ensure_placement_group(aws, placement, group["GroupId"], tags)
            more_tags = {instances.LAUNCH: self.starter.launch, instances.DEADLINE: str(self.deadline)}
            if self.job:
                more_tags[instances.JOB] = self.job
            created: dict[str, Node] = {}
            for request in blueprint.requests(site, key_name=key_name, own_group=group["GroupId"], tags=more_tags):
                self._check_interrupt()
                created.update((node.id, node) for node in self.starter.create(request))
            poll(lambda: self._are_listed(created), CONSISTENCY_SECONDS, aws.interrupt, pause=2)
        return list(created.values())

    def _are_listed(self, nodes: dict[str, Node]) -> bool:
        """Also brings them up to date."""
        listed = instances.describe(self.aws, instances.exactly(f"tag:{instances.LAUNCH}", self.starter.launch))
        nodes.update((node.id, node) for node in listed if node.id in nodes and node.state == "running")
        return nodes.keys() <= {node.id for node in listed}

    def _check_interrupt(self) -> None:
        if self.aws.interrupt:
            self.aws.interrupt.check()
