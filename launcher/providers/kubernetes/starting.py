"""Wait for pods to run, and give up as soon as the cluster says that they will not."""

import time
from collections.abc import Sequence, Set

from launcher.concurrency import Interrupt
from launcher.events import Alert, Listener, Phase
from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.api import Api
from launcher.providers.kubernetes.manifests import Object
from launcher.providers.kubernetes.pending_pods import PendingPodPolicy
from launcher.providers.kubernetes.snapshot import NamespaceSnapshot, take_snapshot
from launcher.settings.groups import Settings
from launcher.types import Node

EVENT_SECONDS = 1


def known_problems(api: Api, snapshot: NamespaceSnapshot) -> set[str]:
    """Return the names of the run's ended pods, and the versions of the warnings so far. These are no news later."""
    ended = {pod["metadata"]["name"] for pod in snapshot.pods} - {node.id for node in snapshot.nodes()}
    warnings = _warnings(api) if snapshot.jobs else []
    return ended | {warning["metadata"]["resourceVersion"] for warning in warnings}


def await_pods(
    api: Api,
    name: str,
    wanted: Sequence[str],
    *,
    kept: Sequence[Node],
    known: Set[str],
    settings: Settings,
    report: Listener,
    interrupt: Interrupt,
) -> list[Node]:
    """Return the `wanted` nodes once all run. `known` is from `known_problems`, before the pods were asked for."""
    policy = PendingPodPolicy(
        settings.limits.wait_for_capacity, settings.job.start_timeout, lambda text: report(Alert(text))
    )
    events_read = time.monotonic()
    while True:
        snapshot = take_snapshot(api, name)
        pods = {pod["metadata"]["name"]: pod for pod in snapshot.pods}
        for node in kept:
            if loss := pod_status.loss(node.name, pods.get(node.id)):
                raise loss
        running = {node.name: node for node in snapshot.nodes() if node.state == "running"}
        missing = set(wanted) - running.keys()
        report(Phase("Starting pods", len(wanted) - len(missing), len(wanted)))
        if not missing:
            return [running[node] for node in wanted]
        pending = [pod for key, pod in pods.items() if key not in known and pod_status.name_of(pod) in missing]
        for pod in pending:
            if loss := pod_status.loss(pod_status.name_of(pod), pod):
                raise loss
        news = []
        if time.monotonic() - events_read > EVENT_SECONDS:
            events_read = time.monotonic()
            # An event that happens again gets a new version.
            news = [warning for warning in _warnings(api) if warning["metadata"]["resourceVersion"] not in known]
        policy.check(snapshot.jobs, pending, news)
        interrupt.sleep(max(0.1, len(wanted) / 200))


def _warnings(api: Api) -> list[Object]:
    return api.find("events", fieldSelector="type=Warning")
