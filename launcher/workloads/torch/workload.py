"""The bundled benchmark in payload/pytorch, started as a PyTorch command would be."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import stdev
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import Settings
from launcher.state.result import StepTime
from launcher.types import Failure, GpuSupport, Rate, Rates, Slot, Task, plural, short_digest
from launcher.workloads.base import NodeFacts, Placement, Preparation, Probe, Workload, payload_program, shell_argv
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.nccl import with_nccl_log
from launcher.workloads.rates import median_rate
from launcher.workloads.torch import TorchSettings, describe, model_named
from launcher.workloads.torch.log import PROGRESS, TorchLog
from launcher.workloads.torch.models import Llama

PACKAGE = "launcher_pytorch"
TORCHRUN = 'python -m torch.distributed.run --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"'
FLAGS = ("device", "precision", "optimizer", "batch_size", "num_batches", "num_warmup_batches")
SETTINGS_USED = (*FLAGS, "model", "halve_on_oom", "num_gpus", "flops_per_unit")
INSTEAD = {"xla": "--compile", "variable_update": "--strategy"}
BF16 = GpuSupport("Training in bf16", 8.0, math.inf, "Use --precision=fp16, or a --worker_type such as g6.xlarge.")
AUTO_BATCH_FACTOR = 8
"""On GPUs, `batch_size=auto` starts from this many times the default, and halves that until it fits."""
PYTORCH_MIB = 250
"""This is the least that one more process costs, libraries shared."""
BYTES_PER_WEIGHT = {"sgd": 8, "momentum": 12, "rmsprop": 12, "adam": 16}
"""The weight, its gradient and the optimizer's state."""


class Torch(Workload):
    reports_loss = True

    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        asked, own = settings.of(BenchmarkSettings), settings.of(TorchSettings)
        self._on_gpu = asked.device == "gpu" if asked.device else gpus > 0
        self._devices = asked.num_gpus or (max(gpus, 1) if self._on_gpu else 1)
        if self._on_gpu and self._devices > gpus:
            raise SettingsError(
                f"The job needs {plural(self._devices, 'GPU')} for each worker, but there are {gpus}. "
                "Change --num_gpus or the workers' machines, or use --device=cpu."
            )
        self._ranks = settings.run.num_workers * self._devices
        name = asked.model or ("resnet50" if self._on_gpu else "resnet-tiny")
        self._model = model = model_named(name)
        self._input_size = own.sequence_length or model.input_size
        self._batch_size = model.batch_size(on_gpu=self._on_gpu)
        if isinstance(asked.batch_size, int):
            self._batch_size = asked.batch_size
        elif asked.batch_size == "auto" and self._on_gpu:
            self._batch_size *= AUTO_BATCH_FACTOR
        self._asked = replace(
            asked,
            model=name,
            halve_on_oom=asked.halve_on_oom or asked.batch_size == "auto",
            num_batches=asked.num_batches or (1000 if self._on_gpu else 50),
            device="gpu" if self._on_gpu else "cpu",
            num_gpus=self._devices,
        )
        length = self._input_size if isinstance(model, Llama) else None
        self._own = replace(own, strategy=own.strategy or model.strategy, sequence_length=length)

    def check(self) -> None:
        super().check()
        unused = [name for name in changed_settings(self._asked) if name not in (*SETTINGS_USED, "benchmarks_dir")]
        if self.given.job.resume:
            unused.append("resume")
        if unused:
            names = [f"{name} (use {INSTEAD[name]})" if name in INSTEAD else name for name in unused]
            listed = ", ".join(names).replace("workload_args", "what follows --")
            raise SettingsError(f"The torch workload does not support {listed}. Leave that out.")
        if self.given.of(TorchSettings).sequence_length and not self._own.sequence_length:
            raise SettingsError(f"{self._asked.model} has no sequences. Leave out --sequence_length.")
        if self._own.compile and not self._asked.num_warmup_batches:
            raise SettingsError("With --compile, the first step compiles the model. Raise --num_warmup_batches.")

    @property
    def settings(self) -> dict[str, Any]:
        used = {name: getattr(self._asked, name) for name in SETTINGS_USED}
        cluster = {"num_workers": self.given.run.num_workers, "num_ps": 0}
        return {**used, **vars(self._own), **cluster, "batch_size": self._batch_size}

    @property
    def summary(self) -> str:
        return describe(self.settings)

    @property
    def slots(self) -> list[Slot]:
        job, weights = self.given.job, 0
        if not self._on_gpu:
            shards = self._ranks if self._own.strategy == "fsdp" else 1
            weights = self._model.parameters * BYTES_PER_WEIGHT[self._asked.optimizer] // shards
        has_own_python = bool(job.python or job.activate)
        return self.given.run.worker_slots(
            gpus=self._devices if self._on_gpu else 0,
            memory_mib=self._devices * (PYTORCH_MIB + weights // 2**20),
            may_listen=True,
            can_use_efa=True,
            uses_image_framework=not (has_own_python or job.setup),
            gpu_support=BF16 if self._asked.precision == "bf16" else None,
        )

    def preparation(self) -> Preparation:
        files = payload_program("pytorch", PACKAGE)
        files[f"{self._asked.model}.json"] = json.dumps(self._model.configuration).encode()
        # FSDP's collectives can be replaced since 2.9.
        requirements = ["torch>=2.9" if self._own.strategy == "fsdp" else "torch>=2.6", "transformers>=5"]
        return Preparation(
            files=files,
            probe=Probe("PyTorch", f"{PACKAGE}/probe.py", requirements),
            revision=f"torch-{short_digest(repr(sorted(files.items())), 12)}",
        )

    def remedy(self, failure: Failure) -> str | None:
        if failure.kind == "oom" and self._asked.halve_on_oom and self._batch_size > 1:
            return f"Trying batch size {self._batch_size // 2}."
        return None

    def apply_remedy(self, failure: Failure) -> None:
        self._batch_size //= 2

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        master = {"MASTER_ADDR": placements[0].node.address, "MASTER_PORT": str(placements[0].port)}
        workers_at = Counter(placement.node.address for placement in placements)
        tasks = []
        for index, placement in enumerate(placements):
            node = placement.node
            env = {**master, "JOB_FOLDER": node.folder, "HF_HUB_OFFLINE": "1"}
            env |= node.gpu_variables if self._on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
            if self._devices == 1:  # This saves the seconds that torchrun takes to start.
                env.update(RANK=str(index), WORLD_SIZE=str(self._ranks), LOCAL_RANK="0")
                starter = "python"
            else:
                starter = f"{TORCHRUN} --nnodes={len(placements)} --node-rank={index} --nproc-per-node={self._devices}"
            command = f"{self._threads(node, workers_at[node.address])}exec {starter} {self._program()}"
            argv = with_nccl_log(shell_argv(command, node.folder, node.address), node)
            tasks.append(placement.task(argv, env=env, progress=PROGRESS))
        return tasks

    def reader(self, task: str) -> TorchLog:
        return TorchLog(task, self._memory_advice(), has_peers=self._ranks > 1)

    def rates(self, readers: Mapping[str, TorchLog]) -> Rates | Failure:
        first = readers[self.slots[0].name]
        if failure := first.check_finished():
            return failure
        rate = Rate(
            value=first.total,
            unit=self._model.unit,
            stdev=stdev(first.step_rates) if len(first.step_rates) > 1 else None,
            tflops=self._model.flops_per_unit(self._input_size) * first.total / self._ranks / 1e12,
        )
        step, compute, communication = first.split_ms
        by_task = {task: log.own_compute_ms for task, log in readers.items() if log.own_compute_ms}
        times = StepTime(step_ms=step, compute_ms=compute, communication_ms=communication, compute_ms_by_task=by_task)
        return Rates(rate, {}, result_fields={"step_time": times})

    def rates_so_far(self, readers: Mapping[str, TorchLog]) -> Rates:
        rates = readers[self.slots[0].name].step_rates  # Each is the whole cluster's.
        return Rates(median_rate(rates, unit=self._model.unit) if rates else None, {})

    def _program(self) -> str:
        """Return the program and its flags as shell text. Every value is a number or one of a few known names."""
        settings = self.settings
        flags = [f"--{name}={settings[name]}" for name in (*FLAGS, "strategy")] + [f"--input_size={self._input_size}"]
        if self._own.compile:
            flags.append("--compile")
        return " ".join(['"$JOB_FOLDER"/run_pytorch.py', f'"$JOB_FOLDER"/{self._asked.model}.json', *flags])

    def _threads(self, node: NodeFacts, workers: int) -> str:
        """Return shell text that divides a machine's cores among its ranks, each of which would take them all."""
        ranks = workers * self._devices
        if self._on_gpu or ranks == 1 or "cores" not in node.hardware:
            return ""
        return f'export OMP_NUM_THREADS="${{OMP_NUM_THREADS:-{max(node.hardware["cores"] // ranks, 1)}}}"; '

    def _memory_advice(self) -> str:
        ways = []
        if self._batch_size > 1:
            ways.append("a lower --batch_size")
        if self._own.sequence_length:
            ways.append("a lower --sequence_length")
        if self._asked.precision == "fp32":
            ways.append("--precision=bf16")
        ways.append("--strategy=fsdp on several devices" if self._own.strategy == "ddp" else "more workers")
        return f"Try {', '.join(ways)}, or a smaller --model."
