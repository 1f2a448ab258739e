"""Put a training benchmark on a cluster with one command. Only the names imported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from launcher.api.attach import attach as attach
    from launcher.api.check import check as check
    from launcher.api.history import History as History
    from launcher.api.history import history as history
    from launcher.api.launch import Cluster as Cluster
    from launcher.api.launch import Job as Job
    from launcher.api.launch import infer as infer
    from launcher.api.launch import launch as launch
    from launcher.api.launch import plan as plan
    from launcher.api.result import Result as Result
    from launcher.api.stacks import stacks as stacks
    from launcher.api.status import status as status
    from launcher.api.terminate import terminate as terminate
    from launcher.errors import CloudError as CloudError
    from launcher.errors import JobFailed as JobFailed
    from launcher.errors import LauncherError as LauncherError
    from launcher.errors import RunBusy as RunBusy
    from launcher.errors import SettingsError as SettingsError
    from launcher.hangs.stacks import Stacks as Stacks
    from launcher.planning.plans import Plan as Plan
    from launcher.recommending.recommendation import Recommendation as Recommendation
    from launcher.recommending.runner import recommend as recommend
    from launcher.reporting.report import Report as Report
    from launcher.reporting.report import report as report
    from launcher.sweeps.runner import sweep as sweep
else:
    # The same names, each loaded at its first use, so that `import launcher` stays quick however the package grows.
    _MODULES = {
        "api.attach": ("attach",),
        "api.check": ("check",),
        "api.history": ("History", "history"),
        "api.launch": ("Cluster", "Job", "infer", "launch", "plan"),
        "api.result": ("Result",),
        "api.stacks": ("stacks",),
        "api.status": ("status",),
        "api.terminate": ("terminate",),
        "errors": ("CloudError", "JobFailed", "LauncherError", "RunBusy", "SettingsError"),
        "hangs.stacks": ("Stacks",),
        "planning.plans": ("Plan",),
        "recommending.recommendation": ("Recommendation",),
        "recommending.runner": ("recommend",),
        "reporting.report": ("Report", "report"),
        "sweeps.runner": ("sweep",),
    }
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"launcher.{module}"), name)
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
