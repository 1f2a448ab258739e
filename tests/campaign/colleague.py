"""Somebody else's run in the same account, which no case may touch."""

import os
from contextlib import suppress

import psutil

from tests.helpers import eventually, finish, job_of, job_processes, log_containing, script, start_cli

RUN = "case"


def abandon_job(home, flags, text):
    """Launch a job, and kill its launcher once the first worker has printed the text."""
    process = start_cli(f"--run={RUN}", *flags, env={**os.environ, "LAUNCHER_HOME": str(home)})
    try:
        return job_of(log_containing(home, "worker/0", text))
    finally:
        process.kill()
        finish(process)


def owner_of(group):
    return next(tag["Value"] for tag in group["Tags"] if tag["Key"] == "launcher:owner")


class Colleague:
    """Has a run of the same name, with a job under way."""

    def __init__(self, rig):
        self._rig = rig
        flags = [
            "--owner=colleague",
            "--num_ps=0",
            "--telemetry=true",
            "--",
            *script({"worker/0": [["steps", 10**6, 1]]}),
        ]
        self._job = abandon_job(rig.folder / "colleague", flags, "images/sec")
        eventually(self._has_settled)
        self.at_first = self.now()

    def _has_settled(self):
        """Whether the node has started the job's sampler, and no longer waits to."""
        tasks = job_processes(self._job)
        with suppress(psutil.Error):
            return "telemetry_worker/0" in tasks and all(process.name() != "sleep" for process in tasks["worker/0"])

    def now(self):
        instances = [found for found in self._rig.instances() if found["Tags"]["launcher:owner"] == "colleague"]
        groups = [group for group in self._rig.own_groups() if owner_of(group) == "colleague"]
        tasks = job_processes(self._job)
        # The sampler starts py-spy again and again, so only whether it lives is compared.
        return instances, groups, {name: name.startswith("telemetry") or own for name, own in tasks.items()}
