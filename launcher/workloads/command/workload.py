"""Any shell command, on every node, with the cluster described in its environment."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.settings.masking import mask
from launcher.types import Rates, Slot, Task, split_name
from launcher.workloads.base import Placement, Preparation, Workload, addresses_by_role, shell_argv
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.command import CommandSettings, first_words
from launcher.workloads.command.log import CommandLog

TASK_SETTINGS_USED = ("device", "num_gpus", "data_dir")


class Command(Workload):
    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        asked, task = settings.of(CommandSettings), settings.task
        if not (asked.command and asked.command.strip()):
            raise SettingsError("The command workload needs --command.")
        self._gpus = 0 if task.device == "cpu" else task.num_gpus or max(gpus, task.device == "gpu")
        if self._gpus > gpus:
            raise SettingsError(
                f"Each worker has {gpus} GPUs, not {self._gpus}. Change --num_gpus or the workers' machines."
            )
        try:
            self._metric = re.compile(asked.metric) if asked.metric else None
        except re.error as error:
            raise SettingsError(f"metric is not a regular expression: {error}.") from error
        self._command = asked.command

    @property
    def summary(self) -> str:
        # Masked first, because a secret that is cut short is no longer recognised.
        return f"command: {first_words(mask(self._command, self.given.job.env))}"

    @property
    def settings(self) -> dict[str, Any]:
        run = self.given.run
        cluster = {"num_workers": run.num_workers, "num_ps": run.num_ps or 0, "colocate_ps": run.colocate_ps}
        used = {name: getattr(self.given.task, name) for name in TASK_SETTINGS_USED}
        return {**asdict(self.given.of(CommandSettings)), **cluster, **used, "num_gpus": self._gpus or used["num_gpus"]}

    @property
    def slots(self) -> list[Slot]:
        run = self.given.run
        return run.worker_slots(gpus=self._gpus, may_listen=True) + run.ps_slots(may_listen=True)

    @property
    def step_tasks(self) -> Sequence[str]:
        return super().step_tasks if self._metric else []

    def check(self) -> None:
        harmless = (*TASK_SETTINGS_USED, "benchmarks_dir")
        if refused := [name for name in changed_settings(self.given.of(BenchmarkSettings)) if name not in harmless]:
            names = ", ".join(refused).replace("workload_args", "what follows --")
            raise SettingsError(f"A command is not given {names}. Put its own flags into --command.")

    def preparation(self) -> Preparation:
        return Preparation(checkpoint_nodes=list(dict.fromkeys(slot.node for slot in self.slots)))

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        cluster = addresses_by_role(placements)
        return [self._task(placement, placements[0], cluster) for placement in placements]

    def reader(self, task: str) -> CommandLog:
        return CommandLog(task, self._metric, has_peers=len(self.slots) > 1)

    def rates(self, readers: Mapping[str, CommandLog]) -> Rates:
        own = {name: reader.rate for name, reader in readers.items() if reader.rate}
        first = next(iter(readers.values()))
        if not self._metric or first.rate:
            return Rates(first.rate, own)
        if first.is_cut:
            return Rates(None, own, f"The job has no throughput: a full disk cost {first.task} some of its output.")
        why = "matched nothing" if first.last_match is None else f"last matched {first.last_match!r}, which is no rate,"
        return Rates(None, own, f"The job has no throughput: --metric {why} in the output of {first.task}.")

    def _task(self, placement: Placement, master: Placement, cluster: Mapping[str, list[str]]) -> Task:
        node, asked, workers = placement.node, self.given.task, self.given.run.num_workers
        role, index = split_name(placement.slot.name)
        torchrun = {"MASTER_ADDR": master.node.address, "MASTER_PORT": master.port, "NNODES": workers}
        variables: dict[str, Any] = {
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}),
            "LAUNCHER_ROLE": role,
            "LAUNCHER_INDEX": index,
            "LAUNCHER_CHECKPOINT_DIR": node.checkpoints,
        }
        if role == "worker":
            torchrun.update(NODE_RANK=index, NPROC_PER_NODE=self._gpus or asked.num_gpus or 1)
            # For a script that is started without torchrun, which sets these anew for each of its processes.
            variables.update(RANK=index, WORLD_SIZE=workers, LOCAL_RANK=0)
        if role != "worker" or asked.device == "cpu":
            variables["CUDA_VISIBLE_DEVICES"] = ""
        elif asked.num_gpus:
            variables["LAUNCHER_GPU_LIMIT"] = self._gpus
        if data := node.data_folder(asked.data_dir):
            variables["LAUNCHER_DATA_DIR"] = data
        # torchrun takes each of its options from a variable with this prefix.
        variables |= torchrun | {f"PET_{name}": value for name, value in torchrun.items()}
        env = {name: str(value) for name, value in variables.items()}
        return placement.task(shell_argv(self._command, node.folder, node.address), env=env)
