"""`export`: from settings to the objects, and to YAML that says how to use them. Nothing here calls a cluster."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import yaml

from launcher.concurrency import Interrupt
from launcher.display.text import printable
from launcher.errors import Problems, SettingsError
from launcher.events import Alert, Listener, Note
from launcher.export.bundle import Bundle, secret_name
from launcher.export.tekton import Build, Pipeline
from launcher.images.container import BUILD_ARGUMENTS
from launcher.planning.load import load_settings, some_values
from launcher.planning.local_files import read_scripts
from launcher.planning.plans import Plan, make_plan
from launcher.providers.ec2.settings import RecipeSettings
from launcher.providers.kubernetes import KubernetesSettings, manifests
from launcher.providers.kubernetes.manifests import NAME, Object, object_name
from launcher.settings.declaration import names_in
from launcher.settings.groups import LimitSettings, RunSettings, Settings, TaskSettings
from launcher.settings.masking import names_with_secrets
from launcher.sweeps.cells import expand
from launcher.sweeps.preflight import checked_cells
from launcher.types import is_s3
from launcher.workloads.registry import WORKLOADS


class Export(NamedTuple):
    objects: list[Object]
    remarks: list[str]
    """These become a comment at the top."""

    def to_yaml(self) -> str:
        header = "".join(f"# {line}\n" for line in printable("\n".join(self.remarks)).splitlines())
        return header + yaml.dump_all(self.objects, Dumper=_Dumper, sort_keys=False, width=10**6).rstrip("\n")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if "\n" in data:
            style = "|"
        elif re.match(r"[-+.\d]|[yYnN]$", data):  # PyYAML leaves y, 08 and 1e3 bare. To kubectl they are not text.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def kubernetes(keywords: Mapping[str, Any], report: Listener) -> Export:
    """Return one job as a Service and Jobs."""
    plan = _plan(load_settings(_for_pods(keywords)), report)
    bundle = Bundle([plan])
    name = _name([plan], bundle)
    objects = bundle.job_objects(plan, name, name, {})
    objects.append(bundle.config_map(name))  # Last, because nobody reads it.
    remarks = [
        plan.workload.summary,
        *(f"  {task}: {line}" for task, line in plan.commands.items()),
        _port_remark([plan]),
        "Start it with `kubectl apply -f FILE`, and remove it with `kubectl delete -f FILE`. Once its pods have ended:",
        f"  kubectl logs --selector={NAME}={name} --tail=-1 --prefix >job.log && launcher report job.log",
    ]
    return _export(objects, remarks, [plan], report)


def tekton(keywords: Mapping[str, Any], sweep: str | None, builder_image: str | None, report: Listener) -> Export:
    """Return a sweep, or one job, as a Tekton pipeline."""
    keywords = _for_pods(keywords)
    named = some_values({name: keywords.get(name) for name in ("run", "config")}, ["run"])
    expansion = expand(sweep or {"run": RunSettings.run, **named}, keywords)
    build = _build(builder_image, [cell.settings for cell in expansion.cells]) if builder_image else None
    built = dict.fromkeys(BUILD_ARGUMENTS) if build else {}  # A plan would call these ignored.
    plans: dict[Settings, Plan] = {}
    cells = []
    problems = Problems()
    for cell in checked_cells(expansion, report, Interrupt(), offline=True):
        if cell.planned.failure:
            report(Alert(f"Left out {cell}: {cell.planned.failure.message}"))
            continue
        with problems.noted():
            settings = cell.settings.replace(run=expansion.name, **built)
            if settings not in plans:
                plans[settings] = _plan(settings, report if not plans else lambda _: None)
            cells.append((plans[settings], cell.values))
    problems.raise_all()
    if not cells:
        raise SettingsError("No cell is left to export.")
    if not build and any("@" not in str(settings.of(KubernetesSettings).image) for settings in plans):
        report(Note("--image names a tag, which may move between cells or runs. A digest (NAME@sha256:...) cannot."))
    bundle = Bundle(list(plans.values()))
    name = _name([plan for plan, _ in cells], bundle, "tekton", build)
    remarks = [
        _port_remark(list(plans.values())),
        "Start it with `kubectl apply -f FILE`, and remove it with `kubectl delete -f FILE`. Once it has ended:",
        f"  kubectl logs --selector=tekton.dev/pipelineRun={name} --tail=-1 >sweep.log && launcher report sweep.log",
    ]
    return _export(Pipeline(name, cells, build).objects(bundle), remarks, list(plans.values()), report)


def _build(builder_image: str, cells: Sequence[Settings]) -> Build:
    """Return what to build, which all cells must agree on."""
    if differing := [name for name in BUILD_ARGUMENTS if len({settings.values()[name] for settings in cells}) > 1]:
        raise SettingsError(f"--builder_image builds one image, but the cells differ in {', '.join(differing)}.")
    framework, *others = sorted({WORKLOADS[settings.job.workload].framework for settings in cells})
    if others:
        raise SettingsError(f"--builder_image builds one image, but the cells need {framework} and {others[0]}.")
    recipe = cells[0].of(RecipeSettings)
    recipe = replace(recipe, extra_script=read_scripts("extra_script", recipe.extra_script))
    return Build(builder_image, recipe, framework)


def _port_remark(plans: Sequence[Plan]) -> str:
    if any(plan.settings.run.allow_open_ports for plan in plans):
        return "With --allow_open_ports there is no NetworkPolicy: any pod may reach the tasks and give them orders."
    return "A NetworkPolicy keeps other pods from the tasks. First check: kubectl auth can-i create networkpolicies"


def _for_pods(keywords: Mapping[str, Any]) -> dict[str, Any]:
    if keywords.get("provider") not in (None, "kubernetes"):
        raise SettingsError(f"An export runs on Kubernetes. Leave out --provider={keywords['provider']}.")
    return {**keywords, "provider": "kubernetes"}


def _plan(settings: Settings, report: Listener) -> Plan:
    problems = Problems()
    with problems.noted():
        _check(settings)
    with problems.noted():
        plan = make_plan(settings, report, Interrupt(), offline=True)
        _refuse_credentials(plan.settings)
    problems.raise_all()
    return plan


def _check(settings: Settings) -> None:
    """Refuse the settings that only work with a launcher, and those that no pod can have."""
    refused = [name for name in ("download", "output", "resume", "detach", "check") if getattr(settings.job, name)]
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


def _refuse_credentials(settings: Settings) -> None:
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


def _name(plans: Sequence[Plan], bundle: Bundle, *more: object) -> str:
    """Return a name that changes with the settings and files, so that an earlier Job never passes for this one."""
    return object_name(plans[0].run, [plan.settings for plan in plans], bundle.digest, *more)


def _export(objects: list[Object], remarks: list[str], plans: Sequence[Plan], report: Listener) -> Export:
    settings = plans[0].settings
    if len({(plan.settings.job.env, plan.settings.of(KubernetesSettings).namespace) for plan in plans}) > 1:
        raise SettingsError("The cells of an export must have the same env and namespace.")
    if namespace := settings.of(KubernetesSettings).namespace:
        for item in objects:
            item["metadata"]["namespace"] = namespace
    if settings.job.env:
        words = ["kubectl", "create", "secret", "generic", secret_name(settings)]
        if namespace:
            words.append(f"--namespace={namespace}")
        command = " ".join([shlex.join(words), *(f"--from-literal={name}=VALUE" for name, _ in settings.job.env)])
        remarks.append(f"The values of --env are not in the manifests. First run: {command}")
        report(Alert(remarks[-1]))
    return Export(objects, remarks)
