"""What the status of a pod, and the events about it, mean to the user. Nothing here calls a cluster."""

import re

from launcher.errors import CloudError, NodeLost, NodeReclaimed, NodeTooSmall, NodeUnfit
from launcher.providers.kubernetes.manifests import CONTAINER, INDEX, ROLE, Object

PULLING = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
TO_WAIT = "To wait for room, or for an autoscaler: --wait_for_capacity=MINUTES"
TOGETHER = "\nAll copies follow the first. To choose its machine: --node_selector=kubernetes.io/hostname=NAME"
REMEDIES = {
    r"Insufficient cpu|\bcpu\b.*(quota|limit)|quota.*\bcpu\b": "--cpu",
    "memory": "--memory",
    r"(Insufficient|requests\.) ?\S+/": "--num_gpus, --gpu_units or --gpu_resource",
    "node affinity/selector": "--node_selector",
    "taint": "--toleration",
    r"(?i)volume|hostPath": "--volume",
    "(?i)service ?account": "--service_account",
    "PodSecurity": "--namespace",
    "pod affinity": "--copies",
}


def name_of(pod: Object) -> str:
    return f"{pod['metadata']['labels'][ROLE]}/{pod['metadata']['annotations'][INDEX]}"


def image_of(pod: Object) -> str:
    return str(next(each["image"] for each in pod["spec"]["containers"] if each["name"] == CONTAINER))


def own_exit_code(pod: Object) -> int | None:
    """If its program has ended by itself. A sidecar may keep the pod running all the same."""
    ended = _container_state(pod).get("terminated", {})
    is_own = ended.get("reason") in ("Completed", "Error") and "deletionTimestamp" not in pod["metadata"]
    return ended["exitCode"] if is_own and not pod["status"].get("reason") else None


def state_of(pod: Object) -> str:
    container = _container_state(pod)
    if "terminated" in container or pod["status"].get("phase") in ("Failed", "Succeeded"):
        return "terminated"
    if "deletionTimestamp" in pod["metadata"]:
        return "shutting-down"
    return "running" if "running" in container and pod["status"].get("podIP") else "pending"


def no_room(pod: Object) -> CloudError | None:
    """The scheduler's word, which holds until the cluster changes."""
    said = _condition(pod, "PodScheduled")
    if said.get("reason") != "Unschedulable":
        return None
    why = said.get("message", "").partition(" preemption: ")[0].partition(" no new claims")[0].rstrip(" .,")
    return CloudError(
        f"{name_of(pod)} is Unschedulable: {why}.\n"
        f"Change {remedies(why) or '--num_workers'}. {TO_WAIT}{TOGETHER * ('pod affinity' in why)}"
    )


def cannot_start(pod: Object) -> CloudError | None:
    waiting, name = _container_state(pod).get("waiting", {}), name_of(pod)
    reason, why = waiting.get("reason"), waiting.get("message", "")
    if reason in PULLING and "QPS" not in why:
        image = image_of(pod)
        return CloudError(f"{name} cannot pull its image {image} ({reason}): {why}\nCheck --image and --pull_secret.")
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        return CloudError(f"{name} cannot start ({reason}): {why}")
    return None


def loss(name: str, pod: Object | None) -> NodeLost | None:
    """Why it has ended, if it has. A pod that has gone is None."""
    if pod and state_of(pod) in ("running", "pending"):
        return None
    status, ended = pod["status"] if pod else {}, _container_state(pod).get("terminated", {}) if pod else {}
    disruption = _condition(pod, "DisruptionTarget") if pod else {}
    if ended.get("reason") == "OOMKilled":
        return out_of_memory(name)
    if status.get("reason") == "Evicted" or disruption.get("status") == "True":
        why = (status.get("message") or disruption.get("message", "")).rstrip(" .")
        advice = "Launch again, or choose steadier machines with --node_selector."
        if re.search("ephemeral|[Ee]mptyDir|Disk", why):
            advice = "Put large files on a --volume."
        elif "emory" in why:
            advice = "Request what it needs with --memory."
        return NodeUnfit(f"The pod of {name} was evicted: {why}.\n{advice}")
    if not pod or "deletionTimestamp" in pod["metadata"]:
        return NodeReclaimed(f"The pod of {name} was deleted.")
    if ended.get("exitCode") == 0:
        return NodeLost(f"The pod of {name} ended by itself, after --idle_minutes or --max_hours.")
    reason, why = (status.get(key) or ended.get(key) for key in ("reason", "message"))
    why = why or f"exit code {ended.get('exitCode')}"
    remedy = remedies(why) or "--node_selector"
    advice = "Check that --image has `sh`, and is for these machines." if ended else f"Change {remedy}."
    return NodeUnfit(f"The pod of {name} failed ({reason}): {why}\n{advice}")


def out_of_memory(name: str) -> NodeTooSmall:
    setting = "--ps_memory" if name.startswith("ps/") else "--memory"
    return NodeTooSmall(f"{name} was OOMKilled: it ran out of memory. Raise {setting}, or lower --batch_size.")


def remedies(message: str) -> str:
    return " or ".join(settings for pattern, settings in REMEDIES.items() if re.search(pattern, message))


def _container_state(pod: Object) -> Object:
    return next((each["state"] for each in pod["status"].get("containerStatuses", []) if each["name"] == CONTAINER), {})


def _condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})
