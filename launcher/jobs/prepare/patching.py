"""Apply a workload's SourcePatch to the sources on one node."""

import hashlib
import posixpath
import threading
from dataclasses import dataclass

from launcher.errors import JobFailed
from launcher.remote import files
from launcher.remote.shell import Shell
from launcher.remote.upload_memos import Memo
from launcher.types import Failure
from launcher.workloads.base import SourcePatch

_PARSING = threading.Lock()
"""Python 3.11's `ast.parse` raises SystemError now and then when threads call it at once."""


@dataclass(frozen=True)
class PatchOutcome:
    patched: tuple[str, ...]
    skipped: tuple[str, ...]
    """The files that may need a fix but do not compile, and so were left alone."""

    def __str__(self) -> str:
        parts = [f"patched {', '.join(self.patched)}"] if self.patched else []
        parts += [f"could not patch {name}" for name in self.skipped]
        return "; ".join(parts) or "already compatible"


def patch_sources(shell: Shell, patch: SourcePatch) -> PatchOutcome:
    sources = files.get(shell, patch.folder, "*.py")
    if patch.entry_point not in sources:
        message = f"There is no {patch.folder}/{patch.entry_point} on {shell.node.name}.\n{patch.if_missing}"
        raise JobFailed(Failure("fatal_environment_error", None, message))
    patched, skipped, written = [], [], {}
    for name, source in sorted(sources.items()):
        try:
            with _PARSING:
                fixed, rules = patch.fix(source.content, name)
        except SyntaxError as error:
            skipped.append(f"{name}, which Python 3 cannot compile (line {error.lineno}: {error.msg})")
            continue
        if rules:
            path = posixpath.join(patch.folder, name)
            _keep_original(shell, path, source)
            files.put(shell, path, source._replace(content=fixed))
            patched.append(f"{name} ({', '.join(rules)})")
            written[name] = files.PathState(hashlib.sha256(fixed).hexdigest())
    if written:  # Or the next upload would take these for a job's work, and keep them.
        folder = files.locate(shell, patch.folder, "").folder
        Memo(shell, folder, ["patch", folder]).write(written)
    return PatchOutcome(tuple(patched), tuple(skipped))


def _keep_original(shell: Shell, path: str, source: files.File) -> None:
    """Save it as NAME.orig, unless that holds an earlier original, which must not be lost either."""
    folder, name = posixpath.split(f"{path}.orig")
    earlier = files.get(shell, folder, name).get(name)
    if earlier and earlier.content != source.content:
        name += f".{hashlib.sha256(source.content).hexdigest()[:8]}"
    files.put(shell, posixpath.join(folder, name), source)
