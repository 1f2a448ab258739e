"""Cells as Tekton's Tasks, a Pipeline and a PipelineRun. Each cell starts the Jobs of `export kubernetes`."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.export.bundle import ARCHIVE, FOLDER, Bundle, new_object
from launcher.export.coordinator import planned_result
from launcher.images import container
from launcher.planning.plans import Plan
from launcher.providers.ec2.settings import RecipeSettings
from launcher.providers.kubernetes import KubernetesSettings
from launcher.providers.kubernetes.manifests import POLICIES, Object, object_name, own_field
from launcher.sweeps.cells import describe_values
from launcher.types import Framework

PERMISSIONS = [
    {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["create", "list", "delete"]},
    {"apiGroups": [""], "resources": ["services"], "verbs": ["create", "list", "delete"]},
    {"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list"]},
    {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
]
POLICY_PERMISSION = {"apiGroups": ["networking.k8s.io"], "resources": [POLICIES], "verbs": ["create", "list", "delete"]}
THIS_RUN = "$(context.pipelineRun.name)"
NO_LIMIT = "0s"
"""Tekton's default is 60 minutes."""
STEP_SCRIPT = f'#!/bin/sh\nexec python3 {ARCHIVE} pipeline_steps "$@"\n'
OPTIONS_FILE = "options.sh"
"""It sets "$@" to the build's options. Tekton would substitute $(params.x) in a step's own text, and has no escape."""
BUILD_SCRIPT = f"""#!/bin/sh
set -eu
repository=$1 tag=$2 result=$3
. "$CONTEXT/{OPTIONS_FILE}"
context=$(mktemp -d)
cp -L "$CONTEXT"/* "$context"
buildah build --tag "$repository:$tag" "$@" "$context"
buildah push --digestfile "$context/digest" "$repository:$tag"
printf '%s@%s' "$repository" "$(cat "$context/digest")" >"$result"
"""


class Build(NamedTuple):
    builder_image: str
    """An image that has buildah."""
    recipe: RecipeSettings
    framework: Framework


class Pipeline:
    """Runs the cells in turn. With a `build`, it first builds their image."""

    def __init__(self, name: str, cells: Sequence[tuple[Plan, Mapping[str, Any]]], build: Build | None) -> None:
        self._name = name
        self._object = partial(new_object, export=name)
        self._cells = cells
        self._build = build
        self._images = [str(plan.settings.of(KubernetesSettings).image) for plan, _ in cells]
        self._settings = cells[0][0].settings
        self._pull_secrets = [{"name": secret} for secret in self._settings.of(KubernetesSettings).pull_secret]
        self._has_policies = not all(plan.settings.run.allow_open_ports for plan, _ in cells)
        if build:
            if len(set(self._images)) > 1:
                raise SettingsError("--builder_image builds one image, but the cells name several.")
            self._images = ["$(tasks.build.results.image)"] * len(cells)

    def objects(self, bundle: Bundle) -> list[Object]:
        name = self._name
        orders = [self._order(number, *cell, bundle) for number, cell in enumerate(self._cells, 1)]
        run = {
            "pipelineRef": {"name": name},
            "timeouts": {"pipeline": NO_LIMIT},
            "taskRunTemplate": {"serviceAccountName": name, "podTemplate": {"imagePullSecrets": self._pull_secrets}},
        }
        return [
            *self._account(),
            bundle.config_map(name),
            *orders,
            *(self._build_objects(self._build) if self._build else []),
            *self._tasks(),
            self._object("tekton.dev/v1", "Pipeline", name, spec=self._pipeline()),
            self._object("tekton.dev/v1", "PipelineRun", name, spec=run),
        ]

    def _account(self) -> list[Object]:
        name = self._name
        rbac = "rbac.authorization.k8s.io"
        account = {"kind": "ServiceAccount", "name": name}
        role = {"apiGroup": rbac, "kind": "Role", "name": name}
        rules = [*PERMISSIONS, POLICY_PERMISSION] if self._has_policies else PERMISSIONS
        return [
            self._object("v1", "ServiceAccount", name, secrets=self._pull_secrets),  # The build pushes with these.
            self._object(f"{rbac}/v1", "Role", name, rules=rules),
            self._object(f"{rbac}/v1", "RoleBinding", name, subjects=[account], roleRef=role),
        ]

    def _order(self, number: int, plan: Plan, values: Mapping[str, Any], bundle: Bundle) -> Object:
        """Return the ConfigMap from which pipeline_steps.py runs one cell."""
        name = object_name(f"cell-{number}", self._name)
        order = {
            "name": name,
            "title": describe_values(values) or plan.workload.summary,
            "planned": planned_result(plan.workload, plan.run, values).to_dict(),
            "first": plan.nodes[0],
            "wait_for_capacity": plan.settings.limits.wait_for_capacity,
            "start_timeout": plan.settings.job.start_timeout,
            "objects": bundle.job_objects(plan, name, self._name, values),
        }
        return self._object("v1", "ConfigMap", f"{self._name}-cell-{number}", data={"cell.json": json.dumps(order)})

    def _task(self, name: str, step: Object, mounts: Mapping[str, str], **spec: Any) -> Object:
        """Return a Task with one step. `mounts` gives the ConfigMap for each folder."""
        volumes = [(f"files-{number}", *mount) for number, mount in enumerate(mounts.items())]
        step = {"name": name, **step, "volumeMounts": [{"name": own, "mountPath": path} for own, path, _ in volumes]}
        spec.update(steps=[step], volumes=[{"name": own, "configMap": {"name": source}} for own, _, source in volumes])
        return self._object("tekton.dev/v1", "Task", f"{self._name}-{name}", spec=spec)

    def _tasks(self) -> list[Object]:
        programs = {FOLDER: self._name}
        results = ("throughput", "summary")
        cell = _step("cell", "/cell/cell.json", "$(params.image)", "$(params.run)", *map(_result_path, results))
        cell["env"] += [own_field("POD_NAME", "metadata.name"), own_field("POD_UID", "metadata.uid")]
        with_cell = {**programs, "/cell": "$(params.cell)"}
        report = _step("report", "$(params.summaries[*])")
        resources = ["jobs", "services", POLICIES] if self._has_policies else ["jobs", "services"]
        return [
            self._task("benchmark", cell, with_cell, params=_texts("image", "run", "cell"), results=_texts(*results)),
            self._task("report", report, programs, params=[*_texts("image"), {"name": "summaries", "type": "array"}]),
            self._task("clean", _step("clean", "$(params.run)", *resources), programs, params=_texts("image", "run")),
        ]

    def _build_objects(self, build: Build) -> list[Object]:
        accelerator = "nvidia" if any(plan.gpus for plan, _ in self._cells) else "cpu"
        options = container.build_options(build.recipe, accelerator, build.framework)
        image = str(self._settings.of(KubernetesSettings).image)
        variables = {"CONTEXT": "/context", "STORAGE_DRIVER": "vfs", "BUILDAH_ISOLATION": "chroot"}
        step = {
            "image": build.builder_image,
            "script": BUILD_SCRIPT,
            "args": [*container.destination(image, build.recipe, accelerator, build.framework), _result_path("image")],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "securityContext": {"capabilities": {"add": ["SETFCAP"]}},
        }
        files = {**container.context_files(build.framework), OPTIONS_FILE: f"set -- {shlex.join(options)}\n"}
        context = self._object("v1", "ConfigMap", f"{self._name}-context", data=files)
        mounts = {variables["CONTEXT"]: context["metadata"]["name"]}
        return [context, self._task("build", step, mounts, results=_texts("image"))]

    def _pipeline(self) -> Object:
        def use(name: str, **params: Any) -> Object:
            task = re.sub(r"cell-\d+", "benchmark", name)
            values = [{"name": key, "value": value} for key, value in params.items()]
            return {"name": name, "taskRef": {"name": f"{self._name}-{task}"}, "timeout": NO_LIMIT, "params": values}

        names = [f"cell-{number}" for number in range(1, len(self._cells) + 1)]
        tasks = [use("build")] if self._build else []
        for name, image in zip(names, self._images, strict=True):
            tasks.append(use(name, image=image, run=THIS_RUN, cell=f"{self._name}-{name}"))
        tasks.append(use("report", image=self._images[0], summaries=[_result(name, "summary") for name in names]))
        # One after another, or they would spoil each other's figures.
        for earlier, task in pairwise(tasks):
            task["runAfter"] = [earlier["name"]]
        return {
            "tasks": tasks,
            "finally": [use("clean", image=self._images[0], run=THIS_RUN)],
            "results": [{"name": f"{name}-throughput", "value": _result(name, "throughput")} for name in names],
        }


def _step(*arguments: str) -> Object:
    """Return a step that runs pipeline_steps.py."""
    no_gpu = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    return {"image": "$(params.image)", "script": STEP_SCRIPT, "args": list(arguments), "env": no_gpu}


def _texts(*names: str) -> list[Object]:
    return [{"name": name, "type": "string"} for name in names]


def _result(task: str, name: str) -> str:
    return f"$(tasks.{task}.results.{name})"


def _result_path(name: str) -> str:
    return f"$(results.{name}.path)"
