"""Test a cluster: a job whose workload is the check."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from typing_extensions import Unpack

from launcher.api.detach import supervise
from launcher.api.keywords import LaunchKeywords, show_keywords
from launcher.api.launch import Job
from launcher.api.result import Result
from launcher.concurrency import Interrupt
from launcher.display.progress import Progress
from launcher.errors import JobFailed, LauncherError, SettingsError
from launcher.planning.load import check_names, load_choices, schema, some_values
from launcher.providers.hosts.host_list import listed_hosts
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.settings.groups import Settings
from launcher.types import Node, split_name
from launcher.workloads.check import SILENT_SECONDS, SPEC
from launcher.workloads.check.log import BAD_NODE

ANSWER_SECONDS = 20
"""How long a node that is already running is waited for, in place of the time that a boot may take."""


@show_keywords
def check(**settings: Unpack[LaunchKeywords]) -> Result:
    """Test the nodes and links of a cluster, which is given as for `launch`, and return the result.

    A bad node raises nothing: the result's status is then `failed`, and its `findings` name the node.
    """
    choices = load_check(settings)
    progress = Progress(quiet=choices[0].job.quiet)
    try:
        return Job(supervise(choices, progress), progress).wait()
    except JobFailed as error:
        if error.failure.kind != BAD_NODE:
            raise
        return Result.of(error.result)


def load_check(keywords: Mapping[str, Any]) -> list[Settings]:
    """Load the settings of a check. What a file or a variable says about the job to run is left out."""
    used = check_names()
    unused = {name: declared.default for name, declared in schema().items() if name not in used}
    if refused := [name for name in unused if keywords.get(name) is not None]:
        raise SettingsError(f"A check does not use {', '.join(refused)}. To check before a job, launch with --check.")
    keywords = {**keywords, "workload": SPEC.name}
    defaults = _whole_cluster(load_choices(keywords))
    given = some_values(keywords, defaults)
    keywords |= {name: value for name, value in defaults.items() if name not in given}
    own = {"workload": SPEC.name, "stall_timeout": SILENT_SECONDS, "telemetry": False}
    return [choice.replace(**unused | own) for choice in load_choices(keywords)]


def _whole_cluster(choices: Sequence[Settings]) -> dict[str, Any]:
    """Return the settings that cover all listed hosts, or all nodes of the run if it exists."""
    spec = PROVIDERS[choices[0].run.provider]
    if spec.has_setting("hosts"):
        return {"num_workers": len(listed_hosts(choices[0])) or 1}
    nodes: list[Node] = []
    for settings in {choice.aws.region: choice for choice in choices}.values():
        with suppress(LauncherError):  # The plan reports it, with all other problems.
            nodes = nodes or create_provider(settings, lambda event: None, Interrupt()).own_nodes()
    values: dict[str, Any] = {}
    for node in sorted(nodes, key=lambda node: split_name(node.name)):
        role, index = split_name(node.name)
        values["num_workers" if role == "worker" else "num_ps"] = index + 1
        if spec.has_setting("worker_type"):
            values |= {f"{role}_type": node.type, "spot": node.spot}
    run = choices[0].run
    is_whole = values.get("num_workers", 0) >= run.num_workers and values.get("num_ps", 0) >= (run.num_ps or 0)
    if is_whole and all(node.state == "running" for node in nodes):
        values["start_timeout"] = ANSWER_SECONDS
    return values
