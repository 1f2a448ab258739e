"""Put a training benchmark on a cluster with one command. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "CloudError",
    "Cluster",
    "Job",
    "JobFailed",
    "LauncherError",
    "Plan",
    "Report",
    "Result",
    "RunBusy",
    "SettingsError",
    "attach",
    "infer",
    "launch",
    "plan",
    "report",
    "status",
    "sweep",
    "terminate",
]

if TYPE_CHECKING:
    from launcher.api.attach import attach
    from launcher.api.cluster import Cluster
    from launcher.api.job import Job
    from launcher.api.launch import infer, launch, plan
    from launcher.api.result import Result
    from launcher.api.status import status
    from launcher.api.terminate import terminate
    from launcher.errors import CloudError, JobFailed, LauncherError, RunBusy, SettingsError
    from launcher.planning.plans import Plan
    from launcher.reporting.report import Report, report
    from launcher.sweeps.runner import sweep
else:
    # The same names, each loaded at its first use, so that `import launcher` stays quick however the package grows.
    _MODULES = {
        "api.attach": ("attach",),
        "api.cluster": ("Cluster",),
        "api.job": ("Job",),
        "api.launch": ("infer", "launch", "plan"),
        "api.result": ("Result",),
        "api.status": ("status",),
        "api.terminate": ("terminate",),
        "errors": ("CloudError", "JobFailed", "LauncherError", "RunBusy", "SettingsError"),
        "planning.plans": ("Plan",),
        "reporting.report": ("Report", "report"),
        "sweeps.runner": ("sweep",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"launcher.{module}"), name)
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
