"""The cluster layout and the flags that tf_cnn_benchmarks and the bundled benchmark share."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.groups import Settings
from launcher.state.result import JobResult
from launcher.types import Failure, Rates, Slot, Task, Traffic, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Preparation, Probe, Workload, addresses_by_role
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.benchmark.log import PROGRESS, BenchmarkLog
from launcher.workloads.benchmark.models import batch_for_memory, model_bytes
from launcher.workloads.benchmark.totals import cluster_rates, summed_rates, with_copies
from launcher.workloads.logs import ReadLog, Spans

CLUSTER_FLAGS = ("job_name", "task_index", "ps_hosts", "worker_hosts", "controller_host")
RECORDED_FLAGS = ("model", "batch_size", "num_batches", "num_warmup_batches", "device", "num_gpus", "variable_update")
MODES_WITH_PS = ("parameter_server", "distributed_replicated")
SINGLE_NODE_MODES = ("parameter_server", "replicated", "independent")
TENSORFLOW_MIB = 320
"""This is what one more TensorFlow process costs, libraries shared."""
BIG_MODEL = re.compile(r"resnet_?(50|101|152)|vgg|inception|xception|convnext|nasnet", re.IGNORECASE)
BIG_MODEL_MIB, BIG_MODEL_MIB_PER_IMAGE = 300, 50
COPIES_SHARE = 0.8
"""Copies share this much of a GPU's memory. Each process needs some more, which TensorFlow does not count."""


class Benchmark(Workload):
    reports_loss = True
    small_model: str
    awaits_services = False
    """Whether the program waits for them by itself, so that all tasks can load TensorFlow at the same time."""

    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        run, asked = settings.run, settings.of(BenchmarkSettings)
        self.copies_share_a_node = settings.node_kind != "container"
        self.asked = asked
        for name in CLUSTER_FLAGS:
            if self.passed_flag(name) is not None:
                raise SettingsError(f"The launcher sets --{name} itself. Use --num_workers and --num_ps.")
        if self.passed_flag("flagfile") is not None:
            raise SettingsError("--flagfile could change settings unseen. Give its flags after -- instead.")
        self.synchronous = (self.passed_flag("cross_replica_sync") or "true").lower() in ("true", "t", "1")
        self.copies = asked.copies
        self.has_comparable_rates = self.copies == 1
        asks_for_cluster = run.num_workers > 1 or run.num_ps or asked.variable_update not in (None, *SINGLE_NODE_MODES)
        if self.copies > 1 and asks_for_cluster:
            raise SettingsError(
                "Copies are independent and share one node. Leave out the cluster's settings, or --copies."
            )
        self.mode, self.num_ps = self._choose_mode(0 if self.copies > 1 else run.num_ps)
        self.on_gpu = asked.device == "gpu" if asked.device else gpus > 0
        self.devices = asked.num_gpus or (max(gpus, 1) if self.on_gpu and self.copies == 1 else 1)
        if self.on_gpu and self.devices > gpus:
            raise SettingsError(
                f"The job needs {plural(self.devices, 'GPU')} for each worker, but there are {gpus}. "
                "Change --num_gpus or the workers' machines, or use --device=cpu."
            )
        self.model = asked.model or ("resnet50" if self.on_gpu else self.small_model)
        self.exchanged_bytes = model_bytes(self.model)
        """What a worker sends in each step, if that is known."""
        default_batch = 64 if self.on_gpu else 32
        self.batch_size = asked.batch_size if isinstance(asked.batch_size, int) else default_batch
        self._awaits_memory = asked.batch_size == "auto"
        self.halves = asked.halve_on_oom or self._awaits_memory
        self.gpu_fraction = asked.gpu_fraction or (round(COPIES_SHARE / self.copies, 4) if self.copies > 1 else None)
        if self.copies * (self.gpu_fraction or 0) > 1.0001:
            raise SettingsError(
                f"{self.copies} copies cannot each have {self.gpu_fraction} of a GPU. Lower --gpu_fraction."
            )
        if not self.on_gpu:
            self.gpu_fraction = None
        self.num_batches = asked.num_batches
        if not (self.num_batches or self.passed_flag("num_epochs")):
            self.num_batches = 1000 if self.on_gpu else 50

    def check(self) -> None:
        if self.copies > 1 and self.given.job.resume:
            raise SettingsError("Copies keep no checkpoints, so they cannot resume.")

    @abstractmethod
    def program(self, node: NodeFacts) -> list[str]:
        """Return the interpreter's arguments that name the program."""

    @abstractmethod
    def own_flags(self, placement: Placement, hosts: Mapping[str, str]) -> dict[str, Any]:
        """Return the flags that only this program has. `hosts` has the tasks' addresses, such as `ps_hosts`."""

    @abstractmethod
    def environment(self, node: NodeFacts) -> dict[str, str]: ...

    @property
    def settings(self) -> dict[str, Any]:
        run = self.given.run
        return {
            **vars(self.asked),
            "model": self.model,
            "batch_size": "auto" if self._awaits_memory else self.batch_size,
            "halve_on_oom": self.halves,
            "gpu_fraction": self.gpu_fraction,
            "num_batches": self.num_batches,
            "device": "gpu" if self.on_gpu else "cpu",
            "num_gpus": self.devices,
            "num_workers": run.num_workers,
            "num_ps": self.num_ps,
            "colocate_ps": run.colocate_ps,
            "variable_update": self.mode,
            "workload_args": list(self.asked.workload_args),
        }

    @property
    def summary(self) -> str:
        mode = self.mode if self.synchronous else f"asynchronous {self.mode}"
        devices = plural(self.devices, "GPU" if self.on_gpu else "CPU device")
        whose = f"for each of {self.copies} copies" if self.copies > 1 else f"per worker, {mode}"
        return f"{self.name}: {self.model}, batch {self.settings['batch_size']} x {devices} {whose}"

    @property
    def slots(self) -> list[Slot]:
        run = replace(self.given.run, num_ps=self.num_ps)
        listens = bool(self.num_ps) or self.mode not in SINGLE_NODE_MODES
        gpus = self.devices if self.on_gpu else 0
        mib = TENSORFLOW_MIB
        if BIG_MODEL.search(self.model) and not (self.on_gpu or self.asked.forward_only):
            mib += BIG_MODEL_MIB + BIG_MODEL_MIB_PER_IMAGE * self.batch_size * self.devices
        workers = run.worker_slots(
            gpus=gpus,
            memory_mib=mib,
            gpu_fraction=self.gpu_fraction,
            listens=listens,
            uses_image_framework=not (self.given.job.python or self.given.job.activate),
        )
        if self.copies > 1:  # The first asks for the GPUs that all share.
            first = replace(workers[0], name="copy/0", node="copy/0")
            names = (f"copy/{index}" for index in range(1, self.copies))
            copies = [first, *(replace(first, name=name, node=name, gpus=0, beside=first.name) for name in names)]
            return [replace(slot, node="worker/0") for slot in copies] if self.copies_share_a_node else copies
        if self.mode == "distributed_all_reduce":  # Under a controller the workers only serve, as a ps does otherwise.
            controller = Slot(name="controller/0", node="worker/0", memory_mib=TENSORFLOW_MIB)
            return [controller, *(replace(slot, kind="service") for slot in workers)]
        traffic = None
        if self.exchanged_bytes and self.num_ps:
            # In every step each worker sends a ps its share of the gradients, and gets as many weights back.
            images = run.num_workers * self.devices * self.batch_size
            traffic = Traffic(self.exchanged_bytes * run.num_workers / self.num_ps, images)
        return workers + run.ps_slots(memory_mib=TENSORFLOW_MIB, listens=True, traffic=traffic)

    @property
    def step_tasks(self) -> Sequence[str]:
        return [slot.name for slot in self.slots] if self.copies > 1 else super().step_tasks

    def fit(self, nodes: Sequence[NodeFacts]) -> None:
        sizes = [gpu["memory_mib"] for node in nodes for gpu in node.hardware.get("gpus", [])]
        if self._awaits_memory and sizes and all(sizes):
            self.batch_size = batch_for_memory(self.model, min(sizes) * (self.gpu_fraction or 1), self.asked.precision)
        self._awaits_memory = False

    def remedy(self, failure: Failure) -> str | None:
        if failure.kind == "oom" and self.halves and self.batch_size > 1:
            return f"Trying batch size {self.batch_size // 2}."
        return None

    def apply_remedy(self, failure: Failure) -> None:
        self.batch_size //= 2

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        hosts = {
            "controller_host" if role == "controller" else f"{role}_hosts": ",".join(addresses)
            for role, addresses in addresses_by_role(placements).items()
        }
        services = tuple(placement.slot.name for placement in placements if placement.slot.kind == "service")
        return [self._task(placement, hosts, services) for placement in placements]

    def reader(self, task: str) -> BenchmarkLog:
        return BenchmarkLog(task)

    def rates(self, readers: Mapping[str, BenchmarkLog]) -> Rates | Failure:
        logs = list(readers.values())
        return summed_rates(logs) if self.copies > 1 else cluster_rates(logs, synchronous=self.synchronous)

    def extend_result(self, result: JobResult, read_log: ReadLog, spans: Spans) -> JobResult:
        return with_copies(result, spans) if self.copies > 1 and result.throughput else result

    def passed_flag(self, name: str) -> str | None:
        """Return the value of a flag after `--`; the last one counts, as it does for the benchmark."""
        value = None
        for word in self.asked.workload_args:
            flag, has_value, text = word.lstrip("-").partition("=")
            if word.startswith("-") and flag in (name, f"no{name}"):
                value = text if has_value else str(flag == name)
        return value

    def _task(self, placement: Placement, hosts: Mapping[str, str], services: tuple[str, ...]) -> Task:
        slot, node = placement.slot, placement.node
        role, index = split_name(slot.name)
        recorded = self.settings
        flags = {name: recorded[name] for name in RECORDED_FLAGS} | self.own_flags(placement, hosts)
        if self._awaits_memory:
            flags["batch_size"] = "<auto>"
        if self.num_batches and self.num_batches < 20:  # Or the last step line would lag far behind the total.
            flags["display_every"] = 1
        if slot.listens or role == "controller":
            flags.update(job_name=role, task_index=index, **hosts)
        env = self.environment(node)
        if self.on_gpu and role in ("worker", "copy"):
            flags["gpu_memory_frac_for_testing"] = self.gpu_fraction
            env.update(node.gpu_variables)
        else:
            env["CUDA_VISIBLE_DEVICES"] = ""
        words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        # In a collective, the others call worker 0 as they start and report an endpoint failure if it is late.
        first = ("worker/0",) if self.mode == "collective_all_reduce" else services
        confine = (f"{node.folder}/confine.py", node.address) if slot.listens and placement.confined else ()
        return placement.task(
            (node.python, "-u", *confine, *self.program(node), *words, *self.asked.workload_args),
            env=env,
            port=placement.port if slot.name in first else None,
            after=() if slot.name in first or (services and self.awaits_services) else first,
            progress=PROGRESS if slot.kind == "main" else None,
        )

    def _choose_mode(self, asked_ps: int | None) -> tuple[str, int]:
        workers = self.given.run.num_workers
        replicate = self.synchronous and asked_ps != 0
        mode = self.asked.variable_update or ("distributed_replicated" if replicate else "parameter_server")
        num_ps = int(mode in MODES_WITH_PS) if asked_ps is None else asked_ps
        if num_ps and mode not in MODES_WITH_PS:
            raise SettingsError(f"variable_update={mode} has no parameter servers. Leave out --num_ps={num_ps}.")
        if workers > 1 and mode in ("replicated", "independent"):
            raise SettingsError(
                f"variable_update={mode} runs on one node, but num_workers is {workers}. "
                "Use distributed_replicated for a cluster."
            )
        if not num_ps and mode in MODES_WITH_PS and (workers > 1 or mode not in SINGLE_NODE_MODES):
            raise SettingsError(
                f"variable_update={mode} with {plural(workers, 'worker')} needs a parameter server. "
                "Raise --num_ps, or choose an all-reduce mode with --variable_update."
            )
        if not self.synchronous and mode != "parameter_server":
            raise SettingsError(
                f"variable_update={mode} is always synchronous. "
                "Use --variable_update=parameter_server with --cross_replica_sync=false."
            )
        return mode, num_ps


def with_tensorflow_probe(preparation: Preparation) -> Preparation:
    """Add the probe, which also reports the git commit of the sources that are patched."""
    source = files("launcher").joinpath("payload").joinpath("probe.py").read_bytes()
    probe = Probe("TensorFlow", "probe.py", [preparation.patch.folder] if preparation.patch else [])
    return replace(preparation, files={**preparation.files, probe.program: source}, probe=probe)
