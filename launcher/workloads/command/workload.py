"""Any shell command, on every node or on the first, with the cluster described in its environment."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.settings.masking import mask
from launcher.types import Rates, Slot, Task, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Preparation, Workload, addresses_by_role, shell_argv
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.command import CommandSettings, first_words, unit_of
from launcher.workloads.command.log import CommandLog
from launcher.workloads.command.metric import MetricLog
from launcher.workloads.command.pattern import Pattern
from launcher.workloads.command.peer_ssh import peer_ssh_files, with_peer_ssh
from launcher.workloads.nccl import with_nccl_log

TASK_SETTINGS_USED = ("device", "num_gpus", "data_dir", "flops_per_unit")
OWN_VARIABLE = re.compile(
    r"(LAUNCHER|PET)_\w+|TF_CONFIG|MASTER_(ADDR|PORT)|NNODES|NPROC_PER_NODE|(NODE_|LOCAL_)?RANK|WORLD_SIZE"
)
AMBIGUOUS = (
    "The throughput is ambiguous: several workers print a rate, which may be each one's own or the whole cluster's. "
    "It is the first worker's figure. To say which it is, pass --metric_scope=cluster, worker or device."
)

AMBIGUOUS_IN_ONE_LOG = (
    "The throughput is ambiguous: all ranks print into one log, so a rate may be one rank's or the whole cluster's. "
    "To say which it is, pass --metric_scope=cluster, worker or device."
)


class Command(Workload):
    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        asked, task = settings.of(CommandSettings), settings.task
        if not (asked.command and asked.command.strip()):
            raise SettingsError("The command workload needs --command.")
        on_gpus = task.device == "gpu" if task.device else gpus > 0
        self._devices = task.num_gpus or (max(gpus, 1) if on_gpus else 1)
        self._gpus = self._devices if on_gpus else 0
        if self._gpus > gpus:
            raise SettingsError(
                f"Each worker has {gpus} GPUs, not {self._gpus}. Change --num_gpus or the workers' machines."
            )
        self._asked = asked
        self._pattern = Pattern(asked.metric) if asked.metric else None
        self._command = asked.command
        self._runs_on_first = asked.run_on == "first"

    @property
    def summary(self) -> str:
        # Masked first, because a secret that is cut short is no longer recognised.
        return f"command: {first_words(mask(self._command, self.given.job.env))}"

    @property
    def settings(self) -> dict[str, Any]:
        run = self.given.run
        cluster = {"num_workers": run.num_workers, "num_ps": run.num_ps or 0, "colocate_ps": run.colocate_ps}
        used = {name: getattr(self.given.task, name) for name in TASK_SETTINGS_USED}
        filled = {"num_gpus": self._gpus or used["num_gpus"], "params": dict(self._asked.params)}
        return {**vars(self._asked), **cluster, **used, **filled}

    @property
    def commands(self) -> list[str]:
        return [self._command]

    @property
    def slots(self) -> list[Slot]:
        run = self.given.run
        workers = run.worker_slots(gpus=self._gpus, may_listen=True, can_use_efa=not run.num_ps)
        if self._runs_on_first:  # The others' tasks are the SSH servers through which their ranks are started.
            workers[1:] = [replace(slot, kind="service") for slot in workers[1:]]
        return workers + run.ps_slots(may_listen=True)

    @property
    def step_tasks(self) -> Sequence[str]:
        """The first worker and the last, on which Megatron prints."""
        last = 0 if self._runs_on_first else self.given.run.num_workers - 1
        return list(dict.fromkeys(["worker/0", f"worker/{last}"]))

    def check(self) -> None:
        harmless = (*TASK_SETTINGS_USED, "benchmarks_dir")
        if refused := [name for name in changed_settings(self.given.of(BenchmarkSettings)) if name not in harmless]:
            names = ", ".join(refused).replace("workload_args", "what follows --")
            raise SettingsError(f"A command is not given {names}. Put its own flags into --command.")
        if not self._pattern and (self._asked.unit or self._asked.metric_scope):
            raise SettingsError(
                "--unit and --metric_scope describe --metric, so add that or leave them out. "
                "A trainer that is recognised has its own unit and scope."
            )
        self._check_params()
        if self._runs_on_first:
            self._check_run_on_first()

    def preparation(self) -> Preparation:
        return Preparation(
            files=peer_ssh_files() if self._runs_on_first else {},
            checkpoint_nodes=list(dict.fromkeys(slot.node for slot in self.slots)),
        )

    def fit(self, nodes: Sequence[NodeFacts]) -> None:
        address, count = Counter(node.address for node in nodes).most_common(1)[0]
        if self._runs_on_first and count > 1:
            raise SettingsError(
                f"--run_on=first needs a machine for each worker, but {count} are at {address}. "
                "List each host once, and give it several ranks with --num_gpus."
            )

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        cluster, hostfile = addresses_by_role(placements), self._hostfile(placements)
        tasks = [self._task(placement, placements[0], cluster, hostfile) for placement in placements]
        return with_peer_ssh(tasks, placements) if self._runs_on_first else tasks

    def reader(self, task: str) -> CommandLog:
        metric = MetricLog(self._pattern, unit_of(self._asked.unit)) if self._pattern else None
        return CommandLog(task, metric, has_peers=len(self.slots) > 1, starts_peers=self._runs_on_first)

    def rates_so_far(self, readers: Mapping[str, CommandLog]) -> Rates:
        printed = {task: rate for task, reader in readers.items() if (rate := reader.rate())}
        if not printed or any(reader.is_cut for reader in readers.values() if reader.problem):
            whys = (f"In the output of {task}, {reader.problem}." for task, reader in readers.items() if reader.problem)
            why = next(whys, None)
            return Rates(None, {}, why and f"The job has no throughput. {why}")
        first = next(iter(printed.values()))
        printed = {task: rate for task, rate in printed.items() if rate.log_format == first.log_format}
        scope, warning = self._asked.metric_scope or first.scope, None
        if self._pattern and self._pattern.skipped_lines:
            warning = f"--metric was too slow for {plural(self._pattern.skipped_lines, 'line')}, which it skipped."
        if self._pattern and not self._asked.metric_scope:
            if len(printed) > 1:
                scope, warning = "ambiguous", AMBIGUOUS
            elif self._runs_on_first and len(self.slots) > 1:
                scope, warning = "ambiguous", AMBIGUOUS_IN_ONE_LOG
        value = fmean(rate.value for rate in printed.values()) if scope in ("worker", "device") else first.value
        counts = (reader.trainers.devices(first.log_format) for reader in readers.values())
        rate = replace(first, value=value, scope=scope, devices=next(filter(None, counts), None))
        return Rates(rate, {task: own.value for task, own in printed.items()}, warning)

    def _check_params(self) -> None:
        names = [name for name, _ in self._asked.params]
        secret = {name for name, _ in self.given.job.env}
        for name in names:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise SettingsError(f"The parameter {name!r} becomes a variable, so use only letters, digits and '_'.")
            if name in secret or names.count(name) > 1:
                raise SettingsError(f"The variable {name} is given twice in params and env. Give it once.")
            if OWN_VARIABLE.fullmatch(name):
                raise SettingsError(f"The launcher sets {name} itself, so it cannot be a parameter.")

    def _check_run_on_first(self) -> None:
        if self.given.run.num_ps:
            raise SettingsError("--run_on=first has no parameter servers. Leave out --num_ps.")
        if self.given.node_kind == "this computer":
            raise SettingsError(
                "--run_on=first is for starting ranks on other machines, and the local provider has only this one. "
                'Leave it out: with one worker, `mpirun --hostfile "$LAUNCHER_HOSTFILE"` starts --num_gpus ranks here.'
            )

    def _hostfile(self, placements: Sequence[Placement]) -> str:
        """Return the hostfile's lines, joined by commas. Open MPI and DeepSpeed refuse an address that has two."""
        workers = Counter(placement.node.address for placement in placements[: self.given.run.num_workers])
        return ",".join(f"{address} slots={count * self._devices}" for address, count in workers.items())

    def _task(self, placement: Placement, master: Placement, cluster: Mapping[str, list[str]], hostfile: str) -> Task:
        node, asked = placement.node, self.given.task
        role, index = split_name(placement.slot.name)
        workers = self.given.run.num_workers
        torchrun = {"MASTER_ADDR": master.node.address, "MASTER_PORT": master.port, "NNODES": workers}
        variables: dict[str, Any] = {
            **dict(self._asked.params),
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}),
            "LAUNCHER_ROLE": role,
            "LAUNCHER_INDEX": index,
            "LAUNCHER_CHECKPOINT_DIR": node.checkpoints,
        }
        if role == "worker":
            torchrun.update(NODE_RANK=index, NPROC_PER_NODE=self._devices)
            variables.update(LAUNCHER_HOSTFILE=f"{node.folder}/hostfile", LAUNCHER_HOSTFILE_TEXT=hostfile)
            variables.update(self._rank_variables(index, master))
        if role != "worker" or asked.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        elif asked.num_gpus:
            variables = {**node.gpu_variables, **variables}
        if data := node.data_folder(asked.data_dir):
            variables["LAUNCHER_DATA_DIR"] = data
        # torchrun takes each of its options from a variable with this prefix.
        variables |= torchrun | {f"PET_{name}": value for name, value in torchrun.items()}
        commands = [] if self._runs_on_first and index else [self._command]
        argv = with_nccl_log(shell_argv(commands, node.folder, node.address), node)
        return placement.task(argv, env={name: str(value) for name, value in variables.items()})

    def _rank_variables(self, index: int, master: Placement) -> dict[str, Any]:
        """Return what a program needs that runs as one process on each worker. torchrun sets its own values."""
        variables: dict[str, Any] = {"JAX_COORDINATOR_ADDRESS": f"{master.node.address}:{master.port}"}
        if not self._runs_on_first:  # All the ranks that mpirun starts on a worker would inherit the same rank.
            variables.update(RANK=index, WORLD_SIZE=self.given.run.num_workers)
            if self._devices == 1:  # With LOCAL_RANK, Lightning starts no process for the other devices.
                variables.update(LOCAL_RANK=0)
            elif not self._gpus:
                variables.update(JAX_NUM_CPU_DEVICES=self._devices)
        # The user's own choice for JAX is kept.
        chosen = {name for name, _ in (*self.given.job.env, *self._asked.params) if name.startswith("JAX_")}
        return {name: value for name, value in variables.items() if name not in chosen}
