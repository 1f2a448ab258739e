"""What can go wrong. A message says what failed, why, and what to do next."""

import shlex
import shutil
import sys
from typing import Any

from launcher.core import FAILURE_KINDS, Failure

INTERRUPTED_EXIT_CODE = 130


class LauncherError(Exception):
    """The base of every error that the launcher raises."""

    kind = "internal_error"
    result: Any = None
    """The `Result` of the job that this error ended, if there was one."""

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, None, str(self))

    @property
    def exit_code(self) -> int:
        return FAILURE_KINDS[self.failure.kind].exit_code


class SettingsError(LauncherError):
    """The input is wrong, or does not fit the run that exists."""

    kind = "bad_settings"


class PassphraseNeeded(SettingsError):
    """The SSH key is encrypted, and neither a passphrase nor an agent can open it."""


class CloudError(LauncherError):
    """Trouble with the cloud, the network or a node."""

    kind = "cloud_error"


class RunBusy(CloudError):
    """The run has a job already."""

    kind = "run_busy"


class NodeError(CloudError):
    """A node cannot be reached or did not do what it was told."""

    kind = "node_error"


class NodeLost(NodeError):
    """A node has stopped or ended."""

    kind = "node_lost"


class JobFailed(LauncherError):
    """A job failed or was cancelled. `result` has the details."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self._failure = failure

    @property
    def failure(self) -> Failure:
        return self._failure


class JobCancelled(JobFailed):
    def __init__(self, failure: Failure | None = None) -> None:
        super().__init__(failure or Failure("cancelled", None, "The job was cancelled."))

    @property
    def exit_code(self) -> int:
        return INTERRUPTED_EXIT_CODE


def command_hint(*words: str) -> str:
    """A launcher command that can be pasted into the user's shell, whether or not it is on PATH."""
    program = ["launcher"] if shutil.which("launcher") else [sys.executable, "-m", "launcher"]
    return shlex.join([*program, *words])
