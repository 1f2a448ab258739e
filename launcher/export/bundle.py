"""The Jobs of an export, and the archive that their pods run: the workloads, and the user's small files.

The archive holds every module of the launcher that PROGRAMS import, so there is no list to keep. Those modules need
Python 3.10 and nothing else.
"""

import ast
import base64
import io
import json
import math
import os
import re
import tokenize
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.planning.inputs import job_inputs
from launcher.planning.plans import Plan, task_environment
from launcher.planning.transfers import Upload
from launcher.planning.upload_contents import UploadContents, explained_upload_errors
from launcher.providers.kubernetes import KubernetesSettings, manifests
from launcher.providers.kubernetes.manifests import NAME, Manifests, Object, literal, object_name, role_sizes
from launcher.settings.declaration import names_in
from launcher.settings.groups import RunSettings, Settings, TaskSettings
from launcher.types import short_digest
from launcher.workloads.registry import WORKLOADS

FOLDER = "/launcher-export"
ARCHIVE = f"{FOLDER}/programs.zip"
LARGEST_KIB = 170
"""`kubectl apply` keeps a copy of the ConfigMap in an annotation, which holds 256 KiB."""
PROGRAMS = ("launcher.export.in_pod", "launcher.export.pipeline_steps")
UNUSED_PAYLOAD = (
    *("confine.py", "peer_ssh.sh", "private_network.py", "s3.py"),
    *("dump_stacks.py", "ranks.py", "site_hook.py", "stack_samples.py", "xids.py"),
)
"""These are left out to make room for uploads."""
CARRIED = ("workload", "setup", "start_timeout", "stall_timeout")
"""Those of the job's settings that the pods need."""
MAIN = b"import importlib, sys\n\nimportlib.import_module(f'launcher.export.{sys.argv.pop(1)}').main()\n"


class Member(NamedTuple):
    content: bytes
    is_executable: bool = False


class Bundle:
    """The archive for these plans, and their start scripts."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        specs = [WORKLOADS[name] for name in {plan.workload.name for plan in plans}]
        self._scripts: dict[str, str] = {}
        self._members = {"__main__.py": Member(MAIN)}
        self._add_modules([*PROGRAMS, *(spec.workload.partition(":")[0] for spec in specs)])
        # A pod calls `preparation` too, so it needs each folder that `payload_program` reads there.
        sent = {name for plan in plans for name in plan.workload.preparation().files}
        programs = [folder.name for folder in files("launcher.payload").iterdir() if f"run_{folder.name}.py" in sent]
        for folder in ["payload", *(f"payload/{name}" for name in programs)]:
            for file in files("launcher").joinpath(folder).iterdir():
                if file.name.endswith((".py", ".sh")) and file.name not in UNUSED_PAYLOAD:
                    content = file.read_bytes()
                    if folder == "payload" and file.name.endswith(".py"):  # A workload's revision is its files' digest.
                        content = _without_prose(content)
                    elif folder == "payload":
                        content = re.sub(rb"(?m)^ *# .*", b"", content)  # A shell script's comments.
                    self._members[f"launcher/{folder}/{file.name}"] = Member(content)
        uploads = dict.fromkeys(upload for plan in plans for upload in plan.transfers.uploads)
        self._uploads = {upload: self._add_upload(upload) for upload in uploads}
        """What in_pod.py needs to unpack each upload."""
        self.digest = _digest(repr(sorted(self._members.items())))

    def job_objects(self, plan: Plan, name: str, config_map: str, cell: Mapping[str, Any]) -> list[Object]:
        """Return the job's objects, and keep its start script for the ConfigMap, whose name is `config_map`."""
        settings = plan.settings
        roles = list(role_sizes(plan.workload.slots))
        variables = [variable for variable, _ in settings.job.env]
        carried = (*names_in(RunSettings, TaskSettings, *WORKLOADS[plan.workload.name].settings), *CARRIED)
        order = {
            "settings": {key: value for key, value in settings.changed().items() if key in carried},
            "gpus": plan.provider.gpus_per_worker(),
            "cell": cell,
            "env": variables,
            "inputs": job_inputs(settings.replace(env=()), plan.transfers),
            "uploads": [self._uploads[upload] for upload in plan.transfers.uploads],
            "coordinator": f"{name}-{roles[0]}-0.{name}",
        }
        start = replace(task_environment(plan), secrets=()).script(f'exec "$job_python" {ARCHIVE} in_pod', {})
        script = f"start-{_digest(start)}.sh"
        self._scripts[script] = start
        command = ["sh", "-c", f'{manifests.ENTER_HOME} && exec "$(command -v bash || echo sh)" {FOLDER}/{script}']
        secrets = [
            {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret_name(settings), "key": variable}}}
            for variable in variables
        ]
        builder = Manifests(name, settings.run, settings.of(KubernetesSettings), plan.workload.slots)
        # The policy is first, so that a pipeline which may not make it starts no pod.
        objects = [] if settings.run.allow_open_ports else [builder.network_policy()]
        objects.append(builder.service())
        for role in roles:
            own_order = {"name": "EXPORTED_JOB", "value": literal(json.dumps({**order, "role": role}))}
            env = [own_order, manifests.own_field("POD_IP", "status.podIP"), *secrets]
            # With a plain backoffLimit or a deadline of its own, a Job would delete its pods, and their logs with them.
            rules = {"backoffLimitPerIndex": 0}
            job = builder.job(role, {"command": command, "env": env}, rules, f"configmap:{config_map}:{FOLDER}:ro")
            if hours := settings.limits.max_hours:
                job["spec"]["template"]["spec"]["activeDeadlineSeconds"] = math.ceil(hours * 3600)
            objects.append(job)
        return objects

    def config_map(self, name: str) -> Object:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path, (content, is_executable) in sorted(self._members.items()):
                member = zipfile.ZipInfo(path)  # Without today's date, so that the output is the same each time.
                member.external_attr = (0o755 if is_executable else 0o644) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED, 9)
        if packed.tell() > LARGEST_KIB * 1024:
            raise _too_large()
        archives = {Path(ARCHIVE).name: base64.b64encode(packed.getvalue()).decode()}
        return new_object("v1", "ConfigMap", name, export=name, data=self._scripts, binaryData=archives)

    def _add_modules(self, names: list[str]) -> None:
        """Add these modules and all that they import. A package that is only passed through stays empty."""
        for name in names:  # The list grows.
            spec = find_spec(name)
            assert spec and spec.origin and spec.parent
            path = Path(*spec.parent.split("."), Path(spec.origin).name)
            source = Path(spec.origin).read_bytes()
            self._members[str(path)] = Member(_without_prose(source))
            for package in path.parents[:-1]:
                self._members.setdefault(f"{package}/__init__.py", Member(b""))
            names += set(_imports(source, spec.parent)) - set(names)

    def _add_upload(self, upload: Upload) -> dict[str, str]:
        with explained_upload_errors(upload.source):
            paths = _files_of(upload)
            if sum(path.stat().st_size for path in paths.values()) > 10 * LARGEST_KIB * 1024:
                raise _too_large()
            members = {
                name: Member(path.read_bytes(), bool(path.stat().st_mode & 0o100)) for name, path in paths.items()
            }
        prefix = f"uploads/{_digest(repr(members))}/"
        self._members.update({prefix + name: member for name, member in members.items()})
        return {"prefix": prefix, "target": f"{upload.target}/" if upload.source.is_dir() else upload.target}


def new_object(version: str, kind: str, name: str, export: str, **content: Any) -> Object:
    """Return an object that is labelled with the name of its export."""
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": {NAME: export}}, **content}


def secret_name(settings: Settings) -> str:
    """Return the name of the Secret with the values of `env`, which no manifest holds."""
    return f"{object_name(settings.run.run)}-env"


def _imports(source: bytes, package: str | None) -> Iterator[str]:
    """Yield the launcher's modules that the source imports, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("launcher."))
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            if module.partition(".")[0] == "launcher" and (spec := find_spec(module)):
                for alias in node.names:
                    is_submodule = spec.parent == module and find_spec(f"{module}.{alias.name}")
                    yield f"{module}.{alias.name}" if is_submodule else module


def _without_prose(source: bytes) -> bytes:
    """Empty the docstrings and comments, to make room for uploads. The line numbers stay, for tracebacks."""
    lines = source.split(b"\n")
    for token in tokenize.tokenize(io.BytesIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1].removesuffix(token.string.encode()).rstrip()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno:
            emptied = lines[node.lineno - 1][: node.col_offset] + b'""'
            lines[node.lineno - 1 : node.end_lineno] = [emptied, *[b""] * (node.end_lineno - node.lineno)]
    return b"\n".join(lines)


def _files_of(upload: Upload) -> dict[str, Path]:
    """Return the upload's files by name. The archive holds no links, so a link becomes a copy of its target."""
    contents = UploadContents(upload)
    paths = dict(contents.files)
    for link in contents.links:
        real = Path(os.path.realpath(upload.source / link))
        if real.is_relative_to(upload.source):
            for path in contents.files.values():
                if path.is_relative_to(real):
                    paths[str(link / path.relative_to(real))] = path
    return paths


def _digest(text: str) -> str:
    return short_digest(text, 8)


def _too_large() -> SettingsError:
    return SettingsError("The uploads are too large for a manifest. Put them into --image, or on a --volume.")
