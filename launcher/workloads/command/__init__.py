"""Any shell command, run on every node."""

from dataclasses import dataclass
from types import MappingProxyType

from launcher.settings.declaration import setting
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.spec import ResultView, WorkloadSpec

LONGEST_SHOWN = 80


@dataclass(frozen=True)
class CommandSettings:
    """Your own command"""

    command: str | None = setting(None, "shell command to run on every node instead of a benchmark", common=True)
    metric: str | None = setting(None, "regular expression whose first group is the throughput in the output")


def first_words(command: str) -> str:
    line = command.strip().splitlines()[0][:LONGEST_SHOWN]
    return line if line == command.strip() else f"{line} ..."


class CommandView(ResultView):
    rate_name = "throughput"
    report_options = MappingProxyType({"colocate_ps": False, "gpu_fraction": None, "command": None, "metric": None})

    def format_rate(self, rate: float) -> str:
        return str(rate)  # In the command's own unit, all its digits may lie beyond two decimals.

    def title(self) -> str | None:
        command = self.settings.get("command")
        return command and f"command, {first_words(command)}"

    def rate_facts(self, rate: float) -> dict[str, str]:
        return {self.rate_name: f"{rate}, worker/0's last match"}


SPEC = WorkloadSpec(
    name="command",
    workload="launcher.workloads.command.workload:Command",
    settings=(CommandSettings, BenchmarkSettings),  # It refuses the benchmarks' settings in its own words.
    defaults=lambda values, node_kind: {"stall_timeout": None},
    implies=lambda values: {"workload": "command"} if "command" in values else {},
    chosen_with="--command",
    view=CommandView,
)
