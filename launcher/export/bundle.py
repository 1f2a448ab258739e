"""The archive that exported pods run: the workloads with their checks, and the user's small files.

Its modules need Python 3.10 and nothing else.
"""

import base64
import hashlib
import io
import os
import zipfile
from importlib.resources import files
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.planning.transfers import Upload
from launcher.planning.upload_contents import UploadContents, explained_upload_errors
from launcher.workloads.registry import WORKLOADS

FOLDER = "/launcher-export"
ARCHIVE = f"{FOLDER}/programs.zip"
LARGEST_KIB = 170
"""`kubectl apply` keeps a copy of the ConfigMap in an annotation, which holds 256 KiB."""
MODULES = {
    "launcher": ("errors", "types"),
    "launcher.bundled": (),
    "launcher.bundled.patches": None,
    "launcher.export": ("coordinator", "in_pod", "pipeline_steps"),
    "launcher.jobs": (),
    "launcher.jobs.prepare": ("node_probe",),
    "launcher.payload": ("probe", "run_command", "sampler"),
    "launcher.payload.cnn": None,
    "launcher.providers": (),
    "launcher.providers.kubernetes": ("manifests", "pending_pods", "pod_status", "settings"),
    "launcher.settings": None,
    "launcher.state": ("home", "result"),
    "launcher.telemetry": ("copies", "gpu_tools", "samples"),
    "launcher.workloads": None,
    **{f"launcher.workloads.{name}": None for name in ("benchmark", *WORKLOADS)},
}
"""By package. None is all."""
DOOR = "import importlib, sys\n\nimportlib.import_module(f'launcher.export.{sys.argv.pop(1)}').main()\n"


class Bundle:
    def __init__(self) -> None:
        self.scripts: dict[str, str] = {}
        self._members = {"__main__.py": (DOOR.encode(), False)}
        for package, wanted in MODULES.items():
            folder = package.replace(".", "/")
            self._members[f"{folder}/__init__.py"] = (b"", False)
            for each in files(package).iterdir():
                stem, _, ending = each.name.partition(".")
                if ending in ("py", "sh") and (wanted is None or stem in wanted):
                    self._members[f"{folder}/{each.name}"] = (each.read_bytes(), False)

    @property
    def digest(self) -> str:
        return _digest(repr(sorted(self._members.items())))

    def add_script(self, text: str) -> str:
        """Returns its path in a pod."""
        name = f"start-{_digest(text)}.sh"
        self.scripts[name] = text
        return f"{FOLDER}/{name}"

    def add_upload(self, upload: Upload) -> dict[str, Any]:
        """Returns what in_pod.py needs to put it in its place."""
        source = upload.source
        with explained_upload_errors(source):
            paths = _files_of(upload)
            if sum(path.stat().st_size for path in paths.values()) > 10 * LARGEST_KIB * 1024:
                raise _too_large()
            members = {name: (path.read_bytes(), bool(path.stat().st_mode & 0o100)) for name, path in paths.items()}
        prefix = f"uploads/{_digest(repr(members))}/"
        self._members.update({prefix + name: member for name, member in members.items()})
        return {"prefix": prefix, "target": upload.target + "/" * source.is_dir()}

    def config_map(self, metadata: dict[str, Any]) -> dict[str, Any]:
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
            "data": self.scripts,
            "binaryData": binary,
        }


def _files_of(upload: Upload) -> dict[str, Path]:
    """A link becomes a copy of the upload's files that it leads to, since the archive holds only files."""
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
