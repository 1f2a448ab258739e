"""The launcher's Jobs and pods in a namespace, at one moment."""

from collections.abc import Iterator
from datetime import datetime

from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.api import Api
from launcher.providers.kubernetes.manifests import NAME, OWNER, ROLE, RUN, Object
from launcher.state.home import check_format
from launcher.types import Node

JOB, SHAPE = "launcher/job", "launcher/shape"
OURS = {"app.kubernetes.io/managed-by": "launcher"}
"""Exported objects lack it, and so are left alone."""


def selector(name: str | None = None) -> str:
    return ",".join(f"{key}={value}" for key, value in {**OURS, NAME: name}.items() if value)


def note(described: Object, key: str) -> str:
    return str(described["metadata"].get("annotations", {}).get(key, ""))


def completed_indexes(job: Object) -> set[int]:
    spans = (each.split("-") for each in job["status"].get("completedIndexes", "").split(",") if each)
    return {index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)}


def is_finished(job: Object) -> bool:
    conditions = job["status"].get("conditions", [])
    return any(each["status"] == "True" and each["type"] != "Suspended" for each in conditions)


class NamespaceSnapshot:
    """Of all runs, or of the objects with that name."""

    def __init__(self, api: Api, name: str | None = None) -> None:
        self._region = region_of(api)
        self.jobs = api.find("jobs", labelSelector=selector(name))
        self.pods = api.find("pods", labelSelector=selector(name))
        for job in self.jobs:
            check_format({"format": int(note(job, "launcher/format") or 1)}, f"The Job {job['metadata']['name']}")

    def job(self, role: str) -> Object | None:
        return next((each for each in self.jobs if each["metadata"]["labels"][ROLE] == role), None)

    def nodes(self) -> list[Node]:
        """Those that have not ended, with those whose pod a Job has yet to create."""
        live = [self._node(pod, pod_status.name_of(pod), pod_status.state_of(pod)) for pod in self.pods]
        found = {(node.run, node.owner, node.name): node for node in live if not node.ended}
        for node in self._promised():
            found.setdefault((node.run, node.owner, node.name), node)
        return list(found.values())

    def _promised(self) -> Iterator[Node]:
        ended = {
            (pod["metadata"]["labels"][NAME], pod_status.name_of(pod))
            for pod in self.pods
            if pod_status.own_exit_code(pod) == 0
        }
        for job in (each for each in self.jobs if not is_finished(each)):
            labels = job["metadata"]["labels"]
            for index in set(range(job["spec"]["completions"])) - completed_indexes(job):
                if (labels[NAME], name := f"{labels[ROLE]}/{index}") not in ended:
                    metadata = {**job["metadata"], "name": f"{job['metadata']['name']}-{index}"}
                    yield self._node({**job["spec"]["template"], "metadata": metadata, "status": {}}, name, "pending")

    def _node(self, pod: Object, name: str, state: str) -> Node:
        return Node(
            id=pod["metadata"]["name"],
            provider="kubernetes",
            run=note(pod, RUN),
            owner=note(pod, OWNER),
            name=name,
            state=state,
            type="pod",
            launched=datetime.fromisoformat(pod["metadata"]["creationTimestamp"].replace("Z", "+00:00")),
            region=self._region,
            zone=pod["spec"].get("nodeName"),
            image=pod_status.image_of(pod),
            private_address=pod["status"].get("podIP"),
            bills=True,
            job=note(pod, JOB) or None,
        )


def region_of(api: Api) -> str:
    return f"{api.context}/{api.namespace}"
