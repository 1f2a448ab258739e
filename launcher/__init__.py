"""Put a training benchmark on a cluster with one command. Only the names in `__all__` are public."""

from launcher.cluster import Cluster, Job, attach, launch, plan
from launcher.errors import CloudError, JobFailed, LauncherError, RunBusy, SettingsError
from launcher.planning.plans import Plan
from launcher.records.result import Result
from launcher.runs import status
from launcher.teardown import terminate

__all__ = [
    "CloudError",
    "Cluster",
    "Job",
    "JobFailed",
    "LauncherError",
    "Plan",
    "Result",
    "RunBusy",
    "SettingsError",
    "attach",
    "launch",
    "plan",
    "status",
    "terminate",
]
