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
    "RuntimeClass|no runtime for": "--runtime_class",
    "PodSecurity": "--namespace",
    "pod affinity": "--copies",
}


def name_of(pod: Object) -> str:
    return f"{pod['metadata']['labels'][ROLE]}/{pod['metadata']['annotations'][INDEX]}"


def image_of(pod: Object) -> str:
    return str(next(container["image"] for container in pod["spec"]["containers"] if container["name"] == CONTAINER))


def own_exit_code(pod: Object) -> int | None:
    """Return the exit code if the pod's program has ended by itself. A sidecar may still keep the pod running."""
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


def claims_of(pod: Object) -> list[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", []))
    return list(dict.fromkeys(claim["claimName"] for claim in claims if claim))


def has_unbound_claim(pod: Object) -> bool:
    return "unbound immediate PersistentVolumeClaims" in _condition(pod, "PodScheduled").get("message", "")


def no_room(pod: Object) -> CloudError | None:
    """Return why the scheduler has no machine for the pod, if it says so."""
    condition = _condition(pod, "PodScheduled")
    if condition.get("reason") != "Unschedulable":
        return None
    why = condition.get("message", "").partition(" preemption: ")[0].partition(" no new claims")[0].rstrip(" .,")
    message = f"{name_of(pod)} is Unschedulable: {why}.\nChange {remedies(why) or '--num_workers'}. {TO_WAIT}"
    return CloudError(message + TOGETHER if "pod affinity" in why else message)


def cannot_start(pod: Object) -> CloudError | None:
    """Return why the pod's container will never start, if that is known."""
    name = name_of(pod)
    waiting = _container_state(pod).get("waiting", {})
    reason, why = waiting.get("reason"), waiting.get("message", "")
    if reason in PULLING and "QPS" not in why:
        image = image_of(pod)
        return CloudError(f"{name} cannot pull its image {image} ({reason}): {why}\nCheck --image and --pull_secret.")
    if reason in ("CreateContainerConfigError", "CreateContainerError"):
        return CloudError(f"{name} cannot start ({reason}): {why}")
    return None


def loss(name: str, pod: Object | None) -> NodeLost | None:
    """Return why the pod has ended, if it has. A pod that has gone is None."""
    deleted = NodeReclaimed(f"The pod of {name} was deleted.")
    if not pod:
        return deleted
    if state_of(pod) in ("running", "pending"):
        return None
    status = pod["status"]
    ended = _container_state(pod).get("terminated", {})
    disruption = _condition(pod, "DisruptionTarget")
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
    if "deletionTimestamp" in pod["metadata"]:
        return deleted
    if ended.get("exitCode") == 0:
        return NodeLost(f"The pod of {name} ended by itself, after --idle_minutes or --max_hours.")
    reason = status.get("reason") or ended.get("reason")
    why = status.get("message") or ended.get("message") or f"exit code {ended.get('exitCode')}"
    remedy = remedies(why) or "--node_selector"
    advice = "Check that --image has `sh`, and is for these machines." if ended else f"Change {remedy}."
    return NodeUnfit(f"The pod of {name} failed ({reason}): {why}\n{advice}")


def out_of_memory(name: str) -> NodeTooSmall:
    setting = "--ps_memory" if name.startswith("ps/") else "--memory"
    return NodeTooSmall(f"{name} was OOMKilled: it ran out of memory. Raise {setting}, or lower --batch_size.")


def remedies(message: str) -> str:
    """Return the settings that may help against a message of the cluster."""
    return " or ".join(settings for pattern, settings in REMEDIES.items() if re.search(pattern, message))


def _container_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", [])
    return next((status["state"] for status in statuses if status["name"] == CONTAINER), {})


def _condition(pod: Object, kind: str) -> Object:
    return next((condition for condition in pod["status"].get("conditions", []) if condition["type"] == kind), {})
