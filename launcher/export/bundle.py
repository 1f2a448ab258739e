"""The archive that exported pods run: the workloads with their checks, and the user's small files.

It holds every module of the launcher that they import. Those need Python 3.10 and nothing else.
"""

import ast
import base64
import hashlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from importlib.resources import files
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from launcher.errors import SettingsError
from launcher.planning.plans import Plan
from launcher.planning.transfers import Upload
from launcher.planning.upload_contents import UploadContents, explained_upload_errors
from launcher.providers.kubernetes.manifests import Object
from launcher.workloads.registry import WORKLOADS

FOLDER = "/launcher-export"
ARCHIVE = f"{FOLDER}/programs.zip"
LARGEST_KIB = 170
"""`kubectl apply` keeps a copy of the ConfigMap in an annotation, which holds 256 KiB."""
PROGRAMS = ("launcher.export.in_pod", "launcher.export.pipeline_steps")
UNUSED_PAYLOAD = ("confine.py", "private_network.py", "s3.py")
"""These are left out to make room for uploads."""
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
        self._add_payload("payload")
        for folder in (folder for spec in specs for folder in spec.payload):
            self._add_payload(f"payload/{folder}")
        uploads = dict.fromkeys(upload for plan in plans for upload in plan.transfers.uploads)
        self.uploads = {upload: self._add_upload(upload) for upload in uploads}
        """What in_pod.py needs to unpack each upload."""
        self.digest = _digest(repr(sorted(self._members.items())))

    def add_script(self, text: str) -> str:
        """Add a shell script, and return its path in a pod."""
        name = f"start-{_digest(text)}.sh"
        self._scripts[name] = text
        return f"{FOLDER}/{name}"

    def config_map(self, metadata: Object) -> Object:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, (content, is_executable) in sorted(self._members.items()):
                member = zipfile.ZipInfo(name)  # Without today's date, so that the output is the same each time.
                member.external_attr = (0o755 if is_executable else 0o644) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED, 9)
        if packed.tell() > LARGEST_KIB * 1024:
            raise _too_large()
        binary = {Path(ARCHIVE).name: base64.b64encode(packed.getvalue()).decode()}
        return {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": metadata,
            "data": self._scripts,
            "binaryData": binary,
        }

    def _add_modules(self, names: list[str]) -> None:
        """Add these modules and all that they import. A package that is only passed through stays empty."""
        for name in names:  # The list grows.
            spec = find_spec(name)
            assert spec and spec.origin
            path = (
                Path(*name.split("."), "__init__.py")
                if spec.parent == name
                else Path(*name.split(".")).with_suffix(".py")
            )
            source = Path(spec.origin).read_bytes()
            self._members[str(path)] = Member(source)
            for package in path.parents[:-1]:
                self._members.setdefault(f"{package}/__init__.py", Member(b""))
            names += set(_imports(source, spec.parent)) - set(names)

    def _add_payload(self, folder: str) -> None:
        for file in files("launcher").joinpath(folder).iterdir():
            if file.name.endswith((".py", ".sh")) and file.name not in UNUSED_PAYLOAD:
                self._members[f"launcher/{folder}/{file.name}"] = Member(file.read_bytes())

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
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _too_large() -> SettingsError:
    return SettingsError("The uploads are too large for a manifest. Put them into --image, or on a --volume.")
