"""Wait for pods to run, and give up as soon as the cluster says that they will not."""

import math
import time
from collections.abc import Sequence

from launcher.concurrency import Interrupt, poll
from launcher.events import Alert, Listener, Phase
from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.api import Api
from launcher.providers.kubernetes.manifests import Object
from launcher.providers.kubernetes.pending_pods import PendingPodPolicy
from launcher.providers.kubernetes.snapshot import NamespaceSnapshot
from launcher.settings.groups import Settings
from launcher.types import Node

EVENT_SECONDS = 1


class Start:
    """Create it before the pods are asked for: what has gone wrong until then is no news."""

    def __init__(self, api: Api, name: str, before: NamespaceSnapshot, settings: Settings, report: Listener) -> None:
        self._api, self._name, self._report = api, name, report
        limits = (settings.limits.wait_for_capacity, settings.job.start_timeout)
        self._patience = PendingPodPolicy(*limits, lambda text: report(Alert(text)))
        self._old_pods = {pod["metadata"]["name"] for pod in before.pods} - {node.id for node in before.nodes()}
        self._old_events = {_identity(each) for each in self._warnings()} if before.jobs else set()
        self._events_read = time.monotonic()

    def finish(self, names: Sequence[str], kept: Sequence[Node], interrupt: Interrupt) -> list[Node]:
        running: dict[str, Node] = {}

        def all_run() -> bool:
            census = NamespaceSnapshot(self._api, self._name)
            pods = {pod["metadata"]["name"]: pod for pod in census.pods}
            for node in kept:
                if loss := pod_status.loss(node.name, pods.get(node.id)):
                    raise loss
            running.clear()
            running.update((node.name, node) for node in census.nodes() if node.state == "running")
            missing = [name for name in names if name not in running]
            self._report(Phase("Starting pods", len(names) - len(missing), len(names)))
            if missing:
                self._judge(census, missing)
            return not missing

        poll(all_run, math.inf, interrupt, pause=max(0.1, len(names) / 200))
        return [running[name] for name in names]

    def _judge(self, census: NamespaceSnapshot, missing: Sequence[str]) -> None:
        pods = [pod for pod in census.pods if pod["metadata"]["name"] not in self._old_pods]
        for pod in pods:
            if (name := pod_status.name_of(pod)) in missing and (loss := pod_status.loss(name, pod)):
                raise loss
        news = []
        if time.monotonic() - self._events_read > EVENT_SECONDS:
            self._events_read = time.monotonic()
            news = [each for each in self._warnings() if _identity(each) not in self._old_events]
        self._patience.judge(census.jobs, [pod for pod in pods if pod_status.name_of(pod) in missing], news)

    def _warnings(self) -> list[Object]:
        return self._api.find("events", fieldSelector="type=Warning")


def _identity(event: Object) -> str:
    """It changes when the event happens again."""
    return str(event["metadata"]["resourceVersion"])
