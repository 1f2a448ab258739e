"""Any shell command, run on every node."""

from launcher.workloads.command.settings import CommandSettings
from launcher.workloads.spec import WorkloadSpec

SPEC = WorkloadSpec(
    name="command",
    workload="launcher.workloads.command.workload:Command",
    settings=(CommandSettings,),
    defaults=lambda values, node_kind: {"stall_timeout": None},
    implies=lambda values: {"workload": "command"} if "command" in values else {},
    chosen_with="--command",
)
