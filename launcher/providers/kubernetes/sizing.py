"""Pods end by making their Job smaller, since it would replace one that was only deleted."""

from collections.abc import Mapping, Sequence

from launcher.concurrency import in_parallel, poll
from launcher.errors import CloudError
from launcher.providers.kubernetes import pod_status
from launcher.providers.kubernetes.api import Api
from launcher.providers.kubernetes.manifests import Object, object_name
from launcher.providers.kubernetes.snapshot import completed_indexes, take_snapshot
from launcher.types import Node, split_name

ENDING_SECONDS = 90


def resize(api: Api, job: Object, size: int) -> None:
    if size:
        api.call("PATCH", "jobs", job["metadata"]["name"], body={"spec": {"completions": size, "parallelism": size}})
    else:
        api.remove("jobs", job["metadata"]["name"])


def end(api: Api, nodes: Sequence[Node]) -> None:
    """End the nodes by their rank, so that a pod that has replaced one of them ends too."""
    by_run: dict[str, set[str]] = {}
    for node in nodes:
        by_run.setdefault(object_name(str(node.run), node.owner), set()).add(node.name)
    in_parallel(lambda name: _end_ranks(api, name, by_run[name]), by_run)


def await_shrinking(api: Api, name: str, sizes: Mapping[str, int]) -> None:
    """Return once no role has pods, or a record of completed ones, beyond its size."""
    left: list[str] = []

    def is_surplus(pod: Object) -> bool:
        role, rank = split_name(pod_status.name_of(pod))
        # A Job that stays keeps the record of its ended pods.
        return role in sizes and rank >= sizes[role] and not (sizes[role] and pod_status.state_of(pod) == "terminated")

    def has_shrunk() -> bool:
        snapshot = take_snapshot(api, name)
        left[:] = [pod["metadata"]["name"] for pod in snapshot.pods if is_surplus(pod)]
        jobs = {role: job for role in sizes if (job := snapshot.job(role))}
        return not left and all(max(completed_indexes(job), default=-1) < sizes[role] for role, job in jobs.items())

    if not poll(has_shrunk, ENDING_SECONDS, None, pause=0.1):
        raise CloudError(f"After {ENDING_SECONDS} s, {', '.join(left)} still have not ended. Is their machine down?")


def _end_ranks(api: Api, name: str, ending: set[str]) -> None:
    """End these nodes of one run. A higher rank that has never had a job goes with them."""
    snapshot = take_snapshot(api, name)
    staying = [split_name(node.name) for node in snapshot.nodes() if node.job and node.name not in ending]
    sizes = {}
    for role, lowest in sorted(map(split_name, ending), reverse=True):
        sizes[role] = max([lowest, *(rank + 1 for its_role, rank in staying if its_role == role)])
    for role, size in sizes.items():
        if (job := snapshot.job(role)) and size < job["spec"]["completions"]:
            resize(api, job, size)
    await_shrinking(api, name, sizes)
    if alive := [f"{role}/{rank}" for role, rank in sorted(map(split_name, ending)) if rank < sizes[role]]:
        raise CloudError(f"{', '.join(alive)} cannot end before the higher ranks of the same Job.")
