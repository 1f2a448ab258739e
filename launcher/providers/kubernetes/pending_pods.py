"""How long pods that do not run yet are waited for. Nothing here calls a cluster."""

import re
import time
from collections.abc import Callable, Iterator, Sequence

from launcher.errors import CloudError
from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.manifests import QUEUE, Object

ROOM_SECONDS = 4
"""The least wait, for pods that are ending to make room."""
HOPELESS = {
    "FailedCreate": "forbidden|denied|invalid",
    "FailedMount": '" not found|type check failed',
    "FailedCreatePodSandBox": "no runtime for",
}
"""The warnings that will not pass, by their reason. Most others do, such as a disk that is slow to attach."""


class PendingPodPolicy:
    """Decides whether to keep waiting for pods. `tell` is given each piece of news once."""

    def __init__(self, minutes_for_room: float, start_timeout: float, tell: Callable[[str], None]) -> None:
        self._room_seconds = max(minutes_for_room * 60, ROOM_SECONDS)
        self._queue_seconds = minutes_for_room * 60 or start_timeout  # Even an empty queue holds pods for a while.
        self._claim_seconds = max(minutes_for_room * 60, start_timeout)
        self._timeout = start_timeout
        self._tell = tell
        self._told: set[str] = set()
        self._began = self._admitted = self._bound = self._scheduled = time.monotonic()

    def check(self, jobs: Sequence[Object], pods: Sequence[Object], warnings: Sequence[Object]) -> None:
        """Raise if more waiting is of no use. `warnings` may be about anything in the namespace."""
        for item in [*jobs, *pods]:
            if item["spec"].get("suspend") or item["spec"].get("schedulingGates"):
                self._await_admission(item["metadata"])
        for pod in pods:
            if error := pod_status.cannot_start(pod):
                raise error
            if pod_status.has_unbound_claim(pod):
                self._await_binding(pod_status.claims_of(pod))
            elif error := pod_status.no_room(pod):
                self._await_room(error)
        for event in _concerning(jobs, pods, warnings):
            text = f"{event['involvedObject']['name']}: {event['reason']}: {event['message']}"
            advice = f"\nChange {remedy}." if (remedy := pod_status.remedies(event["message"])) else ""
            if "exceeded quota" in text:
                if any(job["status"].get("active", 0) < job["spec"]["completions"] for job in jobs):
                    self._await_room(CloudError(f"{text}{advice} {pod_status.TO_WAIT}"))
            elif event["reason"] in HOPELESS and re.search(HOPELESS[event["reason"]], text):
                raise CloudError(text + advice)
            elif event["reason"] not in ("FailedScheduling", "Failed"):  # The pod's status says these better.
                self._say(text)
        if time.monotonic() - self._scheduled > self._timeout:
            raise CloudError(
                f"The pods did not start within {self._timeout:g} s. "
                "If it just takes long to pull their image or to make their volumes, raise --start_timeout."
            )

    def _await_admission(self, metadata: Object) -> None:
        """Count no time in a queue against the waits for claims, for room and for the start."""
        self._admitted = self._bound = self._scheduled = time.monotonic()
        name = metadata["labels"].get(QUEUE)
        queue = f"the queue {name}" if name else "a queue of the cluster"
        if self._admitted - self._began > self._queue_seconds:
            raise CloudError(
                f"After {self._queue_seconds:g} s, {queue} has not admitted {metadata['name']}.\n"
                "To wait longer: --wait_for_capacity=MINUTES"
            )
        if self._admitted - self._began > ROOM_SECONDS:
            why = " To see why: kubectl describe workloads" if name else ""
            self._say(f"Waiting for up to {self._queue_seconds:g} s for {queue} to admit the pods.{why}")

    def _await_binding(self, claims: Sequence[str]) -> None:
        """Kubernetes may take 15 s to bind a new claim, and minutes if it has to make the volume."""
        self._bound = self._scheduled = time.monotonic()
        claim = f"the claim {' or '.join(claims)}"  # The scheduler does not say which.
        why = f"To see why: kubectl describe pvc {' '.join(claims)}"
        if self._bound - self._admitted > self._claim_seconds:
            raise CloudError(
                f"After {self._claim_seconds:g} s, {claim} is not bound to a volume. {why}\n"
                "Change --volume. To wait longer: --wait_for_capacity=MINUTES"
            )
        if self._bound - self._admitted > ROOM_SECONDS:
            self._say(f"Waiting for up to {self._claim_seconds:g} s for {claim} to be bound to a volume. {why}")

    def _await_room(self, lack: CloudError) -> None:
        self._scheduled = time.monotonic()
        if self._scheduled - self._bound > self._room_seconds:
            raise lack
        if self._scheduled - self._bound > ROOM_SECONDS:
            self._say(f"Waiting for room. {str(lack).splitlines()[0]}")

    def _say(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._tell(text)


def _concerning(jobs: Sequence[Object], pods: Sequence[Object], warnings: Sequence[Object]) -> Iterator[Object]:
    """Yield the warnings about these Jobs and pods, and about the pods' claims."""
    uids = {item["metadata"]["uid"] for item in [*jobs, *pods]}
    claims = {("PersistentVolumeClaim", name) for pod in pods for name in pod_status.claims_of(pod)}
    for warning in warnings:
        about = warning["involvedObject"]
        if about.get("uid") in uids or (about.get("kind"), about.get("name")) in claims:
            yield warning
