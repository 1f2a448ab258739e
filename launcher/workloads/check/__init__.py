"""Test a cluster's nodes and links, and name the bad ones."""

from collections.abc import Mapping
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.groups import Settings, TaskSettings
from launcher.workloads.spec import ResultView, SweepRules, WorkloadSpec

SILENT_SECONDS = 12
"""A node at work prints a line every 2 s, but onto the disk that it is testing."""


class CheckView(ResultView):
    is_in_reports = False

    def rate_facts(self, usual: dict[str, str]) -> dict[str, str]:
        return {}

    def more_facts(self) -> dict[str, str]:
        if not (check := self.result.check):
            return {}
        facts = {} if self.result.findings else {"findings": "none"}
        if check["all_reduce"]:
            facts["all-reduce"] = describe_all_reduce(check["all_reduce"])
        if check["skipped"]:
            facts["skipped"] = "\n".join(check["skipped"])
        return facts

    def table(self) -> list[list[str]]:
        nodes = (self.result.check or {}).get("nodes", {})
        rows = [{"NODE": name, **_cells(node)} for name, node in nodes.items()]
        header = list(dict.fromkeys(title for row in rows for title in row))
        header = [title for title in header if any(row.get(title) for row in rows)]
        return [header, *([row.get(title) or "-" for title in header] for row in rows)] if rows else []


def describe_all_reduce(measured: Mapping[str, Any]) -> str:
    size = f"{measured['bytes'] / 2**20:g} MiB among {measured['ranks']} ranks"
    efa = {True: ", over EFA", False: ", not over EFA", None: ""}[measured["uses_efa"]]
    return f"{_figure(measured['bus_gb_per_sec'])} GB/s of bus bandwidth ({size}, with {measured['backend']}{efa})"


def _cells(node: Mapping[str, Any]) -> dict[str, str]:
    rates = sorted(filter(None, node["matmul_tflops"]))
    cells = {
        "STATE": node["state"],
        "GPUS": _figure(node["gpus"]),
        "ECC": _figure(node["ecc_errors"]),
        "XIDS": "" if node["xids"] is None else ",".join(map(str, node["xids"])) or "none",
        "TFLOP/S": " to ".join(dict.fromkeys(map(_figure, rates[:1] + rates[-1:]))),
        "CORE": "" if node["core_share"] is None else f"{node['core_share']:.0%}",
        "SEND GBIT/S": _figure(node["send_gbit"]),
        "RECEIVE GBIT/S": _figure(node["receive_gbit"]),
    }
    for name, disk in node["disks"].items():
        label = "" if name == "home" else f"{name.upper()} "
        cells |= {f"{label}{way.upper()} MIB/S": _figure(disk[f"{way}_mib_per_sec"]) for way in ("write", "read")}
    return cells


def _figure(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:.3g}" if number < 100 else f"{number:.0f}"


class _SweepRules(SweepRules):
    def for_trial(self, settings: Settings) -> Settings:
        raise SettingsError("A check trains nothing, so it has no rate to compare.")


SPEC = WorkloadSpec(
    name="check",
    workload="launcher.workloads.check.workload:Check",
    settings=(TaskSettings,),
    defaults=lambda values, node_kind: {"stall_timeout": SILENT_SECONDS, "telemetry": False},
    chosen_with="`check`",
    cannot_export=lambda settings: ["a check"],
    view=CheckView,
    sweep_rules=_SweepRules(),
)
