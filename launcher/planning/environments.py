"""Choose where a job's tasks run: in its image, or on nodes that are given only what the workload needs."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from launcher.errors import SettingsError
from launcher.planning.ecr import check_in_ecr
from launcher.planning.gpus import task_variables
from launcher.planning.tensorflow_use import uses_tensorflow
from launcher.planning.transfers import Transfers
from launcher.providers.base import Provider
from launcher.providers.lookups import Lookups
from launcher.remote.container import Container
from launcher.remote.job_folder import Environment
from launcher.settings.groups import ContainerSettings, Settings
from launcher.settings.volumes import INSTANCE_STORE, container_binds
from launcher.types import Slot, gpus_seen, split_name
from launcher.workloads.base import Workload
from launcher.workloads.registry import WORKLOADS

IMAGE_GB = 100
"""Room for a large training image, packed and unpacked."""
IMAGE_NAME = re.compile(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
HOMES_AND_TMP = ("/home", "/root", "/tmp")


def node_slots(settings: Settings, workload: Workload, provider: Provider) -> list[Slot]:
    """Return the workload's slots with what they need of their nodes: room for an image, or a framework."""
    slots = [replace(slot, framework=WORKLOADS[workload.name].framework) for slot in workload.slots]
    if settings.is_for_any_job:  # EFA cannot be added to a running node.
        slots = [replace(slot, can_use_efa=split_name(slot.name)[0] == "worker") for slot in slots]
    if _runs_all_in_image(settings, slots):
        return [
            replace(
                slot,
                in_container=True,
                disk_gb=slot.disk_gb + IMAGE_GB,
                needs_image_setup=provider.asks_for_setup(),
                uses_image_framework=False,
            )
            for slot in slots
        ]
    if workload.commands and settings.node_kind == "machine":
        is_needed = provider.asks_for_setup() or _needs_tensorflow(settings, workload.commands, provider.lookups)
        return [replace(slot, needs_image_setup=is_needed) for slot in slots]
    return slots


def check_image(settings: Settings, slots: Sequence[Slot], lookups: Lookups) -> None:
    """Refuse an image that the job cannot run in. Kubernetes checks its own."""
    image = settings.of(ContainerSettings).image
    if not image or settings.node_kind == "container":
        return
    if not any(slot.in_container for slot in slots):
        raise SettingsError(
            f"--image={image} cannot be used with --provider={settings.run.provider}, which runs tasks as they are.\n"
            "Leave it out (it may come from $LAUNCHER_IMAGE), or reach this computer over SSH with --hosts=localhost."
        )
    if not IMAGE_NAME.fullmatch(image) or re.fullmatch(r"ami-[0-9a-f]{8,17}", image):
        raise SettingsError(
            f"--image={image} is no container image. It has the form [REGISTRY/]NAME[:TAG], with NAME in lower case. "
            "An AMI goes into --ami."
        )
    if all(slot.in_container for slot in slots):
        _check_downloads(settings)
    lookups.get(("ECR", image, settings.aws), lambda: check_in_ecr(image, settings.aws))


def job_environment(settings: Settings, workload: Workload, slots: Sequence[Slot], transfers: Transfers) -> Environment:
    """Return the environment on the nodes, with the container if some of `slots` have one."""
    job = settings.job
    on_node = Environment(job.python, job.activate, transfers.workdir, task_variables(settings))
    if not (tasks := {slot.name for slot in slots if slot.in_container}):
        return on_node
    container = Container(
        image=str(settings.of(ContainerSettings).image),
        tasks=tasks,
        gpus={slot.node: gpus_seen(slots, slot.node) for slot in slots},
        binds=_binds(settings, workload, transfers),
    )
    if len(tasks) < len(slots):
        return replace(on_node, container=replace(container, has_setup=False))
    container = replace(container, python=job.python, activate=job.activate)
    return replace(on_node, python=None, activate=None, container=container)


def _runs_all_in_image(settings: Settings, slots: Sequence[Slot]) -> bool:
    """A workload that puts some of its tasks into a container itself keeps the others on the node."""
    is_given = settings.node_kind == "machine" and bool(settings.of(ContainerSettings).image)
    return is_given and not any(slot.in_container for slot in slots)


def _needs_tensorflow(settings: Settings, commands: Sequence[str], lookups: Lookups) -> bool:
    job = settings.job
    texts = [*commands, *job.setup]
    if any("git0/benchmarks" in text for text in texts):
        return True
    if (chosen := f"{job.python or ''}{job.activate or ''}") and "launcher-env" not in chosen:
        return False
    question = "TensorFlow", tuple(texts), job.upload
    return bool(settings.run.num_ps) or lookups.get(question, lambda: uses_tensorflow(texts, job.upload))


def _binds(settings: Settings, workload: Workload, transfers: Transfers) -> list[str]:
    """Return the volumes, and the other places outside the home that the job names."""
    volumes = container_binds(settings)
    binds = {bind.path: f"{bind.folder}:{bind.path}{':ro' if bind.is_read_only else ''}" for bind in volumes}
    preparation = workload.preparation()
    named = [INSTANCE_STORE, settings.task.data_dir, preparation.patch and preparation.patch.folder]
    for upload in transfers.uploads:
        is_into_folder = upload.source.is_file() and upload.target.endswith("/")
        named.append(upload.target + upload.source.name if is_into_folder else upload.target)
    for paths, mode in ((named, ""), (preparation.inputs, ":ro")):
        for path in (posixpath.normpath(path) for path in paths if path and path.startswith("/")):
            if not _is_under(path, [bind.path for bind in volumes]):
                binds[path] = f"{path}:{path}{mode}"
    return list(binds.values())


def _check_downloads(settings: Settings) -> None:
    """Refuse a download from the container's own disk, which is gone by then."""
    kept = [*HOMES_AND_TMP, INSTANCE_STORE, settings.task.data_dir or "/tmp"]
    kept += [path for bind in container_binds(settings) for path in (bind.folder, bind.path)]
    kept += [text.rpartition(":")[2] for text in settings.job.upload]
    for text in settings.job.download:
        if text.startswith("/") and not _is_under(text.partition(":")[0], kept):
            raise SettingsError(
                f"download={text}: with --image, what is written there ends with the container. "
                "Write to the working folder, the home, /tmp or a --volume."
            )


def _is_under(path: str, folders: Sequence[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)
