"""What can go wrong. A message says what failed, why, and what to do next."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any, cast

from launcher.types import FAILURE_KINDS, Failure

INTERRUPTED_EXIT_CODE = 130


class LauncherError(Exception):
    """The base of every error that the launcher raises."""

    kind = "internal_error"
    result: Any = None
    """The `Result` of the job that this error ended, if there was one."""
    parts: tuple["LauncherError", ...] = ()
    """The problems, if it reports several."""
    candidates: Sequence[dict[str, Any]] = ()
    """If no candidate of a launch passed its checks, each with its reason."""

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, None, str(self))

    def reword(self, change: Callable[[str], str]) -> None:
        """Apply `change` to all the text of this error."""
        self.args = tuple(change(part) if isinstance(part, str) else part for part in self.args)

    @property
    def exit_code(self) -> int:
        return FAILURE_KINDS[self.failure.kind].exit_code


class SettingsError(LauncherError):
    """The input is wrong, or does not fit the run that exists."""

    kind = "bad_settings"


class DamagedFile(SettingsError):
    """A file under LAUNCHER_HOME cannot be read, or does not hold what the launcher wrote."""

    @classmethod
    def at(cls, path: object, cause: Exception) -> "DamagedFile":
        return cls(f"Cannot read {path} ({type(cause).__name__}: {cause}). Restore or delete it.")


class PassphraseNeeded(SettingsError):
    """The SSH key is encrypted, and neither a passphrase nor an agent can open it."""


class CloudError(LauncherError):
    """The cloud, the network or a node has failed."""

    kind = "cloud_error"


class NoCapacity(CloudError):
    """Another place, or a later try, may do better. `summary` says why in a few words, for a table."""

    def __init__(self, message: str, summary: str = "") -> None:
        super().__init__(message)
        self.summary = summary or message


class OverQuota(CloudError):
    """A smaller launch, or one of another type, may be allowed."""


class RunBusy(CloudError):
    """The run has a job already."""

    kind = "run_busy"


class TakenOver(RunBusy):
    """Another launcher supervises the job now, or has begun a later one."""


class StorageError(CloudError):
    """Data could not reach the nodes, or results could not leave them."""

    kind = "storage_error"


class NodeError(CloudError):
    """A node cannot be reached or did not do what it was told."""

    kind = "node_error"


class NodeLost(NodeError):
    """A node has stopped or ended."""

    kind = "node_lost"


class NodeUnfit(NodeLost):
    """Nodes like this one cannot do the job, so a run that was made for it is ended."""


class NodeTooSmall(NodeUnfit):
    kind = "oom"


class NodeReclaimed(NodeLost):
    """The provider took the node, so nobody meant the job to end."""

    kind = "node_reclaimed"


class SpotInterruption(NodeReclaimed):
    kind = "spot_interruption"


class JobFailed(LauncherError):
    """A job failed or was cancelled. `result` has the details."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)

    @property
    def failure(self) -> Failure:
        return cast(Failure, self.args[0])

    def reword(self, change: Callable[[str], str]) -> None:
        self.args = (reworded(self.failure, change),)


class JobCancelled(JobFailed):
    exit_code = INTERRUPTED_EXIT_CODE

    def __init__(self, failure: Failure | None = None) -> None:
        super().__init__(failure or Failure("cancelled", None, "The job was cancelled."))


class Problems(list[LauncherError]):
    """Errors of independent steps, to be reported together."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Collect the error that the block raises, if any, and go on."""
        try:
            yield
        except LauncherError as error:
            self.append(error)

    def raise_all(self, combined: type[LauncherError] | None = None) -> None:
        """Raise the errors as one, if there are any. Default class: SettingsError if one is that, else CloudError."""
        parts = {str(part): part for error in self for part in error.parts or [error]}
        if len(parts) > 1:
            wrong_input = any(isinstance(part, SettingsError) for part in parts.values())
            items = ("- " + message.replace("\n", "\n  ") for message in parts)
            error_class = combined or (SettingsError if wrong_input else CloudError)
            error = error_class("\n".join([f"There are {len(parts)} problems.", *items]))
            error.parts = tuple(parts.values())
            raise error
        if parts:
            raise self[0]


def reworded(failure: Failure, change: Callable[[str], str]) -> Failure:
    return replace(failure, message=change(failure.message), lines=tuple(map(change, failure.lines)))


def import_extra(package: str, needed_by: str, *requirements: str) -> ModuleType:
    """Import an optional package, or say that `needed_by` needs it and how to install `requirements`."""
    try:
        return import_module(package)
    except ImportError as error:
        install = shlex.join([sys.executable, "-m", "pip", "install", *(requirements or [package])])
        message = f"{needed_by} needs {package}, which cannot be imported ({error}). Run: {install}"
        raise SettingsError(message) from error


def command_hint(*words: str) -> str:
    """Return a launcher command that can be pasted into the user's shell, whether or not it is on PATH."""
    program = ["launcher"] if shutil.which("launcher") else [sys.executable, "-m", "launcher"]
    return shlex.join([*program, *words])
