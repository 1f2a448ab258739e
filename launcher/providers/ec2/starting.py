"""Create or restart instances, and wait until they run."""

import secrets
from collections.abc import Sequence, Set
from typing import Any

from launcher.concurrency import Interrupted, poll
from launcher.errors import CloudError
from launcher.events import Listener, Phase
from launcher.providers.ec2 import groups, instances, quotas
from launcher.providers.ec2.api import NO_CAPACITY, Aws, AwsError
from launcher.types import Node

LOST_ANSWER_SECONDS = 15
JUST_MADE = (groups.NOT_FOUND, "InvalidKeyPair.NotFound", "InvalidPlacementGroup.Unknown")
TRY_ELSEWHERE = (*NO_CAPACITY, "Unsupported", "InsufficientFreeAddressesInSubnet", "SpotMaxPriceTooLow")


class NoCapacity(CloudError):
    """Another zone, or a later try, may do better."""


class Starter:
    """Remembers what it has created. `aws` has an interrupt; `steady` has none. `ended` grows as nodes end."""

    def __init__(self, aws: Aws, steady: Aws, report: Listener, ended: Set[str]) -> None:
        self.launch = secrets.token_hex(8)
        self._aws = aws
        self._steady = steady
        self._report = report
        self._ended = ended
        self._created: dict[str, Node] = {}
        self._unanswered = False

    def create(self, request: dict[str, Any]) -> list[Node]:
        count, instance_type = request["MinCount"], request["InstanceType"]
        # The spot quota is slow to notice that instances have ended.
        retry_on = [*JUST_MADE, quotas.SPOT_EXCEEDED] if self._ended else JUST_MADE
        try:
            answer = self._aws.call(
                "ec2:RunInstances", doing=f"start {count} x {instance_type}", retry_on=retry_on, **request
            )
        except Interrupted:
            self._unanswered = True
            raise
        except AwsError as error:
            self._unanswered = error.unclear
            if error.code in TRY_ELSEWHERE:
                raise NoCapacity(f"{count} x {instance_type}: {error.reason}") from error
            raise self._with_quota(
                error, instance_type, spot="SpotOptions" in request.get("InstanceMarketOptions", {})
            ) from error
        # They count as pending until a listing, which has their public addresses, says otherwise.
        known = {"Tags": request["TagSpecifications"][0]["Tags"], "State": {"Name": "pending"}}
        nodes = [instances.as_node({**each, **known}, self._aws.region) for each in answer["Instances"]]
        self._created.update((node.id, node) for node in nodes)
        return nodes

    def created(self) -> list[Node]:
        """Includes what a request made whose answer never came."""
        known = len(self._created)

        def found_more() -> bool:
            tagged = instances.describe(self._steady, instances.exactly(f"tag:{instances.LAUNCH}", self.launch))
            self._created.update((node.id, node) for node in tagged)
            return len(self._created) > known

        if self._unanswered:
            poll(found_more, LOST_ANSWER_SECONDS, None, pause=3)
            self._unanswered = False
        return list(self._created.values())

    def await_running(self, nodes: Sequence[Node], timeout: float) -> list[Node]:
        """Nodes that are stopped or stopping at first are started again."""
        latest = {node.id: node for node in nodes}
        waking = {node.id for node in nodes if node.asleep}
        asleep = set(waking)

        def all_run() -> bool:
            latest.update(instances.refreshed(self._aws, list(latest.values())))
            if stopped := [latest[each] for each in asleep if latest[each].state == "stopped"]:
                self._restart(stopped)
                asleep.difference_update(node.id for node in stopped)
            for node in latest.values():
                if node.bills:
                    waking.discard(node.id)
                elif node.ended or node.id not in waking:
                    is_full = str(node.reason).startswith("Server.InsufficientInstanceCapacity")
                    raise NoCapacity(f"{node.type}: {node.reason}") if is_full else instances.lost(node)
            running = sum(node.state == "running" for node in latest.values())
            self._report(Phase("Waiting for instances", running, len(latest)))
            return running == len(latest)

        if all(node.state == "running" for node in nodes) or poll(all_run, timeout, self._aws.interrupt, pause=2):
            return list(latest.values())
        late = ", ".join(
            f"{node.name} ({node.id}, {node.state})" for node in latest.values() if node.state != "running"
        )
        raise CloudError(f"Not running after {timeout:g} s: {late}.\nTry again, or raise --start_timeout.")

    def _restart(self, nodes: Sequence[Node]) -> None:
        try:
            self._aws.call("ec2:StartInstances", InstanceIds=[node.id for node in nodes])
        except AwsError as error:
            if error.code in NO_CAPACITY:
                raise NoCapacity(f"The stopped nodes cannot start again: {error.reason}") from error
            raise self._with_quota(error, nodes[0].type, spot=False) from error

    def _with_quota(self, error: AwsError, instance_type: str, *, spot: bool) -> CloudError:
        if error.code not in quotas.EXCEEDED:
            return CloudError(str(error))
        return CloudError(
            f"{error}\n{quotas.advice(self._aws.region, quotas.quota_of(instance_type, spot=spot), spot=spot)}"
        )
