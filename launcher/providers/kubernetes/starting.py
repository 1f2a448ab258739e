"""Wait for pods to run, and give up as soon as the cluster says that they will not."""

import math
import time
from collections.abc import Sequence

from launcher.core import Node
from launcher.errors import CloudError
from launcher.events import Alert, Listener, Phase
from launcher.providers.kubernetes import troubles
from launcher.providers.kubernetes.api import Api
from launcher.providers.kubernetes.census import Census
from launcher.providers.kubernetes.manifests import Object
from launcher.settings.groups import Settings
from launcher.waiting import Interrupt, poll

ROOM_SECONDS = 4
"""For pods that are ending to make room, and for a claim to be bound."""
EVENT_SECONDS = 1


class Start:
    """Create it before the pods are asked for: what has gone wrong until then is no news."""

    def __init__(self, api: Api, name: str, before: Census, settings: Settings, report: Listener) -> None:
        self._api, self._name, self._report = api, name, report
        self._timeout = settings.job.start_timeout
        self._patience = max(settings.limits.wait_for_capacity * 60, ROOM_SECONDS)
        self._old_pods = {pod["metadata"]["name"] for pod in before.pods} - {node.id for node in before.nodes()}
        self._old_events = {_identity(each) for each in self._warnings(before)} if before.jobs else set()
        self._told: set[str] = set()
        self._began = self._placed = self._events_read = time.monotonic()

    def finish(self, names: Sequence[str], kept: Sequence[Node], interrupt: Interrupt) -> list[Node]:
        running: dict[str, Node] = {}

        def all_run() -> bool:
            census = Census(self._api, self._name)
            pods = {pod["metadata"]["name"]: pod for pod in census.pods}
            for node in kept:
                if loss := troubles.loss(node.name, pods.get(node.id)):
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

    def _judge(self, census: Census, missing: Sequence[str]) -> None:
        now = time.monotonic()
        for pod in census.pods:
            if pod["metadata"]["name"] in self._old_pods or (name := troubles.name_of(pod)) not in missing:
                continue
            if error := troubles.cannot_start(pod) or troubles.loss(name, pod):
                raise error
            if error := troubles.no_room(pod):
                self._placed = now
                if now - self._began > self._patience:
                    raise error
                if now - self._began > ROOM_SECONDS:
                    self._tell(f"Waiting for room. {str(error).splitlines()[0]}")
        if now - self._events_read > EVENT_SECONDS:
            self._events_read = now
            for event in (each for each in self._warnings(census) if _identity(each) not in self._old_events):
                if troubles.is_fatal(event):
                    raise CloudError(troubles.describe_event(event))
                if event["reason"] not in ("FailedScheduling", "Failed"):  # The pod's status says these better.
                    self._tell(troubles.describe_event(event))
        if now - self._placed > self._timeout:
            raise CloudError(
                f"The pod of {missing[0]} did not start within {self._timeout:g} s. "
                "If its image is just slow to pull, raise --start_timeout."
            )

    def _warnings(self, census: Census) -> list[Object]:
        ours = {each["metadata"]["uid"] for each in [*census.jobs, *census.pods]}
        events = self._api.find("events", fieldSelector="type=Warning")
        return [each for each in events if each["involvedObject"].get("uid") in ours]

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._report(Alert(text))


def _identity(event: Object) -> str:
    """It changes when the event happens again."""
    return str(event["metadata"]["resourceVersion"])
