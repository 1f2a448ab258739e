"""Create or restart instances, and wait until they run."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any

from launcher.core import Node, plural, split_name
from launcher.errors import CloudError, NodeLost
from launcher.events import Listener, Phase
from launcher.providers.ec2 import instances
from launcher.providers.ec2.api import despite, error_code, explained
from launcher.providers.ec2.groups import ensure_group
from launcher.providers.ec2.site import Site, instance_type
from launcher.settings.groups import Ec2Settings, RunSettings
from launcher.waiting import Interrupt, poll

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client

LOST_ANSWER_SECONDS = 15


@dataclass
class Starter:
    client: "EC2Client"
    run: RunSettings
    settings: Ec2Settings
    report: Listener
    interrupt: Interrupt
    _launch: str = field(default_factory=lambda: secrets.token_hex(8))
    _created: list[Node] = field(default_factory=list)
    _unanswered: bool = False

    def create(self, site: Site, names: Sequence[str]) -> list[Node]:
        """One call for each role, unless the missing ranks have gaps."""
        self.interrupt.check()
        self.report(Phase(f"Requesting {plural(len(names), 'instance')} in {site.zone}"))
        with explained("make the run's security group"):
            own_group = ensure_group(self.client, self.run, site.vpc, str(self.settings.key_name))
        for block in _consecutive(names):
            self.interrupt.check()
            request = self._request(site, own_group, block)
            with explained(f"start {len(block)} x {request['InstanceType']} in {site.zone}"):
                self._run_instances(request)
        return self._created

    def created(self) -> list[Node]:
        """Includes what a request made whose answer never came."""
        nodes = {node.id: node for node in self._created}

        def found_more() -> bool:
            tagged = instances.describe(self.client, instances.exactly(f"tag:{instances.LAUNCH}", self._launch))
            nodes.update((node.id, node) for node in tagged)
            return len(nodes) > len(self._created)

        if self._unanswered:
            with explained("look for instances whose launch was not confirmed"):
                poll(found_more, LOST_ANSWER_SECONDS, None, pause=3)
            self._created, self._unanswered = list(nodes.values()), False
        return self._created

    def await_running(self, nodes: Sequence[Node], timeout: float) -> list[Node]:
        """Nodes that are stopped or stopping at first are started again."""
        latest = {node.id: node for node in nodes}
        asleep = {node.id for node in nodes if node.state in ("stopping", "stopped")}
        waking = set(asleep)

        def all_run() -> bool:
            # A new instance may be missing from the listing for a while.
            latest.update(instances.describe_ids(self.client, list(latest)))
            if stopped := [each for each in asleep if latest[each].state == "stopped"]:
                self.client.start_instances(InstanceIds=stopped)
                asleep.difference_update(stopped)
            for node in latest.values():
                if node.ended or (not node.bills and node.id not in waking):
                    raise lost(node)
            running = sum(node.state == "running" for node in latest.values())
            self.report(Phase("Waiting for instances", running, len(latest)))
            return running == len(latest)

        with explained("bring the instances up"):
            if all(node.state == "running" for node in nodes) or poll(all_run, timeout, self.interrupt, pause=2):
                return list(latest.values())
        late = ", ".join(
            f"{node.name} ({node.id}, {node.state})" for node in latest.values() if node.state != "running"
        )
        raise CloudError(f"Not running after {timeout:g} s: {late}.\nTry again, or raise --start_timeout.")

    def _run_instances(self, request: dict[str, Any]) -> None:
        self._unanswered = True
        try:
            answer = despite(["InvalidGroup.NotFound"], lambda: self.client.run_instances(**request))
        except Exception as error:
            response = getattr(error, "response", None) or {}
            first_try = not response.get("ResponseMetadata", {}).get("RetryAttempts")
            refused = error_code(error) == "InsufficientInstanceCapacity" or (error_code(error) and first_try)
            self._unanswered = not refused
            raise
        self._unanswered = False
        # They count as pending until a listing, which has their public addresses, says otherwise.
        tags = request["TagSpecifications"][0]["Tags"]
        details = ({**each, "Tags": tags, "State": {"Name": "pending"}} for each in answer["Instances"])
        self._created += [instances.as_node(each, self.client.meta.region_name) for each in details]

    def _request(self, site: Site, own_group: str, names: Sequence[str]) -> dict[str, Any]:
        role, first_rank = split_name(names[0])
        tags = {
            **instances.run_tags(self.run),
            instances.ROLE: role,
            instances.FIRST_RANK: str(first_rank),
            instances.LAUNCH: self._launch,
            "Name": f"{self.run.run}/{role}",
        }
        return {
            "ImageId": self.settings.ami,
            "InstanceType": instance_type(self.settings, names[0]),
            "MinCount": len(names),
            "MaxCount": len(names),
            "KeyName": self.settings.key_name,
            "SubnetId": site.subnet,
            "SecurityGroupIds": [site.user_group, own_group],
            "ClientToken": f"{self._launch}-{role}-{first_rank}",
            "TagSpecifications": [instances.tag_specification(kind, tags) for kind in ("instance", "volume")],
        }


def lost(node: Node) -> NodeLost:
    return NodeLost(
        f"{node.name} ({node.id}) is {node.state}: {node.reason or 'EC2 gives no reason'}.\n"
        "The same command again replaces or restarts it."
    )


def _consecutive(names: Sequence[str]) -> Iterator[list[str]]:
    def block(numbered: tuple[int, str]) -> tuple[str, int]:
        role, rank = split_name(numbered[1])
        return role, rank - numbered[0]

    return ([name for _, name in group] for _, group in groupby(enumerate(names), block))
