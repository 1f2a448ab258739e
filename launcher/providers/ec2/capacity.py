"""Get a job's nodes: zone by zone, and for as long as the user will wait."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

import tenacity

from launcher.concurrency import retrying
from launcher.events import Alert, Listener, Note, Phase
from launcher.providers.ec2 import groups
from launcher.providers.ec2.api import Aws
from launcher.providers.ec2.claim import claimed
from launcher.providers.ec2.launch_spec import LaunchSpec
from launcher.providers.ec2.node_diff import NodeDiff
from launcher.providers.ec2.ssh_access import SshAccess
from launcher.providers.ec2.starting import NoCapacity, Starter, await_running
from launcher.providers.ec2.subnets import Subnet
from launcher.types import Node, plural

LONGEST_PAUSE_SECONDS = 30


class _RunChanged(Exception):
    """The run's nodes are no longer those that the LaunchSpec was made for."""


@dataclass(kw_only=True)
class Acquisition:
    """One call of `acquire`."""

    aws: Aws
    starter: Starter
    ssh: SshAccess
    report: Listener
    claim_holder: str
    timeout: float
    spec: LaunchSpec | None
    """The plan's, if it has one. It is made again whenever the run's nodes have changed."""
    make_spec: Callable[[NodeDiff], LaunchSpec]
    list_nodes: Callable[[], NodeDiff]
    release: Callable[[Sequence[Node]], None]

    def run(self, wait_seconds: float) -> list[Node]:
        """Return the job's nodes, all running."""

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
        has_changed = tenacity.retry_if_exception_type(_RunChanged)
        replan = retrying(math.inf, self.aws.interrupt, longest_pause=3, retry=has_changed)
        try:
            return list(rounds(replan, self._try_all_zones))
        except NoCapacity as error:
            wait = "a longer --wait_for_capacity" if wait_seconds else "--wait_for_capacity=MINUTES"
            raise NoCapacity(f"{error}\nTry {wait}, other instance types or another --region.") from error

    def _try_all_zones(self) -> list[Node]:
        diff = self.list_nodes()
        if not diff.missing:
            return await_running(self.aws, diff.reused, self.timeout, self.report)
        if not (self.spec and self.spec.diff.has_same_nodes(diff)):
            self.spec = self.make_spec(diff)
        refusals = ""
        for subnet in self.spec.subnets:
            try:
                created = self._create(self.spec, subnet)
                return await_running(self.aws, [*diff.reused, *created], self.timeout, self.report)
            except NoCapacity as error:
                refusals += f"\n  {subnet.zone}: {error}"
                self.report(Note(f"No capacity in {subnet.zone}."))
                self.release(self.starter.created())
        where = "any usable zone"
        if diff.existing:
            where = f"this zone, where the run's other {plural(len(diff.existing), 'node')} hold it"
        raise NoCapacity(f"There is no capacity in {where}:{refusals}")

    def _create(self, spec: LaunchSpec, subnet: Subnet) -> list[Node]:
        aws, run = self.aws, spec.run
        aws.interrupt.check()
        key_name = spec.key_name or self.ssh.key_pairs.create()
        tags = spec.group_tags(key_name)
        with claimed(aws, run, subnet.vpc, self.claim_holder, tags, self.report):
            if not self.list_nodes().has_same_nodes(spec.diff):
                raise _RunChanged
            self.report(Phase(f"Requesting {plural(len(spec.diff.missing), 'instance')} in {subnet.zone}"))
            group = groups.ensure_group(aws, run, subnet.vpc, tags)
            if spec.network.ssh_sources:
                self.ssh.admit(run.run, run.owner, group, spec.network.ssh_sources)
            if (placement := spec.placement_group(subnet)) == groups.placement_name(run, subnet.zone):
                groups.ensure_placement_group(aws, placement, group["GroupId"], tags)
            return self.starter.create(spec.requests(subnet, key_name, group["GroupId"], self.starter.tags))
