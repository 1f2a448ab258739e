"""A plan as a Service and Jobs, and what such an export must refuse."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.errors import SettingsError
from launcher.export.bundle import ARCHIVE, FOLDER, Bundle
from launcher.planning.plans import Plan, task_environment
from launcher.providers.kubernetes import manifests
from launcher.providers.kubernetes.manifests import Manifests, Object, literal, object_name, role_sizes
from launcher.providers.kubernetes.settings import KubernetesSettings
from launcher.settings.declaration import names_in
from launcher.settings.groups import LimitSettings, RunSettings, Settings, TaskSettings
from launcher.settings.masking import names_with_secrets
from launcher.types import is_s3
from launcher.workloads.registry import WORKLOADS

CARRIED = ("workload", "setup", "start_timeout", "stall_timeout")
"""Those of the job's settings that the pods need."""


def check(settings: Settings) -> None:
    """Refuse the settings that only work with a launcher, and those that no pod can have."""
    refused = [name for name in ("download", "output", "resume", "detach") if getattr(settings.job, name)]
    if is_s3(settings.task.data_dir):
        refused.append("a data_dir in S3")
    refused += WORKLOADS[settings.job.workload].cannot_export(settings)
    if settings.limits.idle_minutes not in (0, LimitSettings.idle_minutes):
        refused.append("idle_minutes")
    if refused:
        raise SettingsError(
            f"An export cannot do {', '.join(refused)}. Leave that out (a --volume can hold data and results), "
            "or launch with --provider=kubernetes."
        )
    manifests.check(settings.of(KubernetesSettings))


def refuse_credentials(settings: Settings) -> None:
    """Raise if the manifests would hold a credential in a URL or a value of `env`. Scripts must have been read.

    Masking it is no way out, since a masked command could not run.
    """
    exported = (*names_in(TaskSettings, *WORKLOADS[settings.job.workload].settings), "setup", "activate")
    values = {name: value for name, value in settings.values().items() if name in exported}
    if names := names_with_secrets(values, settings.job.env):
        raise SettingsError(
            f"The export would show a credential in a URL, or a value of --env, in {' and '.join(names)}.\n"
            "Give it as --env=NAME=VALUE, and write $NAME in its place, inside single quotes: "
            "--setup='git clone https://$TOKEN@HOST/REPOSITORY'. The pods then read it from a Secret."
        )


def secret_name(settings: Settings) -> str:
    """Return the name of the Secret with the values of `env`, which no manifest holds."""
    return f"{object_name(settings.run.run)}-env"


def objects(plan: Plan, name: str, bundle: Bundle, config_map: str, cell: Mapping[str, Any]) -> list[Object]:
    """Return the job's objects, and add its start script to the bundle, which its pods find in `config_map`."""
    settings = plan.settings
    roles = list(role_sizes(plan.workload.slots))
    variables = [variable for variable, _ in settings.job.env]
    carried = (*names_in(RunSettings, TaskSettings, *WORKLOADS[plan.workload.name].settings), *CARRIED)
    values = {name: value for name, value in settings.changed().items() if name in carried}
    order = {
        "settings": values,
        "gpus": plan.provider.gpus_per_worker(),
        "cell": cell,
        "env": variables,
        "uploads": [bundle.uploads[upload] for upload in plan.transfers.uploads],
        "coordinator": f"{name}-{roles[0]}-0.{name}",
    }
    start = replace(task_environment(plan), secrets=()).script(f'exec "$job_python" {ARCHIVE} in_pod', {})
    command = ["sh", "-c", f'{manifests.ENTER_HOME} && exec "$(command -v bash || echo sh)" {bundle.add_script(start)}']
    secrets = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret_name(settings), "key": variable}}}
        for variable in variables
    ]
    run_manifests = Manifests(name, settings.run, settings.of(KubernetesSettings), plan.workload.slots)

    def job_of(role: str) -> Object:
        env = [
            {"name": "EXPORTED_JOB", "value": literal(json.dumps({**order, "role": role}))},
            manifests.own_field("POD_IP", "status.podIP"),
            *secrets,
        ]
        # With a plain backoffLimit or a deadline of its own, a Job would delete its pods, and their logs with them.
        rules = {"backoffLimitPerIndex": 0}
        job = run_manifests.job(role, {"command": command, "env": env}, rules, f"configmap:{config_map}:{FOLDER}:ro")
        if hours := settings.limits.max_hours:
            job["spec"]["template"]["spec"]["activeDeadlineSeconds"] = math.ceil(hours * 3600)
        return job

    # First, so that a pipeline which may not make the policy starts no pod.
    policies = [] if settings.run.allow_open_ports else [run_manifests.network_policy()]
    return [*policies, run_manifests.service(), *map(job_of, roles)]
