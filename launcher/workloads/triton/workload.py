"""Inference: Triton and the client in payload/infer, on one node."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.errors import Problems, SettingsError, import_extra
from launcher.remote.files import script
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import ON_NODE, ContainerSettings, Settings, local_data
from launcher.settings.sources import did_you_mean
from launcher.state.result import JobResult, Measurement
from launcher.types import IMAGES, NEVER, Finding, Rate, Rates, Slot, Task, is_s3, plural
from launcher.workloads.base import TABLES, NodeFacts, Placement, Preparation, Workload, payload_program, shell_argv
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.logs import ReadLog, Spans
from launcher.workloads.triton import CLIENT_HOME, CLIENT_PYTHON, TRITON_IMAGE, InferSettings
from launcher.workloads.triton.image import gpu_support
from launcher.workloads.triton.log import ClientLog, ServerLog

PACKAGE = "launcher_infer"
BENCHMARK_SETTINGS_USED = ("device", "num_gpus", "num_batches", "num_warmup_batches")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
URL = re.compile(r"(?:(https?|grpcs?)://)?[\w.-]+:\d+/?")
DISK_GB = 60
"""This holds Triton's image, packed and unpacked, and the decoded images."""


class Triton(Workload):
    def __init__(self, settings: Settings, gpus: int) -> None:
        super().__init__(settings, gpus)
        asked = self._asked = settings.of(InferSettings)
        benchmark = self._benchmark = settings.of(BenchmarkSettings)
        self._is_local = settings.node_kind == "this computer"
        uses_gpus = not (asked.url or benchmark.device == "cpu")
        self._gpus = benchmark.num_gpus or max(gpus, benchmark.device == "gpu") if uses_gpus else 0
        if self._gpus > gpus:
            raise SettingsError(f"The node has {plural(gpus, 'GPU')}, not {self._gpus}. Change --num_gpus or its type.")
        scheme = (asked.url or "").partition("://")[0]
        self._protocol = asked.protocol or ("grpc" if scheme in ("grpc", "grpcs") else "http")
        image, is_pod = settings.of(ContainerSettings).image, settings.node_kind == "container"
        self._in_container = not (asked.url or is_pod) and bool(image or not asked.server_command)
        self._image = image or TRITON_IMAGE if self._in_container or is_pod else None

    @property
    def summary(self) -> str:
        asked = self._asked
        where = f"at {asked.url}" if asked.url else f"on {plural(self._gpus, 'GPU') if self._gpus else 'the CPU'}"
        summary = f"triton: {', '.join(asked.models) or 'every model'} {where}, over {self._protocol}"
        return f"{summary}, in {self._image}" if self._image else summary

    @property
    def settings(self) -> dict[str, Any]:
        used = {name: getattr(self._benchmark, name) for name in BENCHMARK_SETTINGS_USED}
        filled = {"protocol": self._protocol, "num_gpus": self._gpus or None, "image": self._image}
        return {**vars(self._asked), **used, **filled}

    @property
    def slots(self) -> list[Slot]:
        client = Slot(name="client/0", node="worker/0", needs_image_setup=False)
        server = replace(client, name="server/0", kind="service", gpus=self._gpus)
        if self._in_container:
            server = replace(server, disk_gb=DISK_GB, in_container=True, gpu_support=gpu_support(self._image))
        return [client] if self._asked.url else [client, server]

    @property
    def uploads(self) -> list[str]:
        sources = {name: local_data(getattr(self._asked, name)) for name in ("model_repository", "images")}
        return [f"{path}:{self._target(name, path)}" for name, path in sources.items() if path and not self._is_local]

    @property
    def staged_data(self) -> str | None:
        return self._asked.images if is_s3(self._asked.images) else None

    @property
    def s3_inputs(self) -> dict[str, str]:
        asked = self._asked
        paths = {"images": asked.images}
        if asked.models and asked.model_repository:
            paths.update({f"model {name}": f"{asked.model_repository.rstrip('/')}/{name}" for name in asked.models})
        else:
            paths["model_repository"] = asked.model_repository
        return {name: path for name, path in paths.items() if path and is_s3(path)}

    def check(self) -> None:
        problems = Problems(map(SettingsError, [*self._setting_problems(), *self._file_problems()]))
        if self._is_local and self.given.job.python == sys.executable and not find_spec("tritonclient"):
            with problems.noted():
                import_extra("tritonclient", "Inference on this computer", "tritonclient[http,grpc]", "pillow")
        problems.raise_all()

    def preparation(self) -> Preparation:
        files = payload_program("infer", PACKAGE)
        setup = ""
        if self.given.job.python == CLIENT_PYTHON:
            node_sh = script("packages.sh") + files[f"{PACKAGE}/node.sh"].decode()
            setup = shlex.join(["bash", "-c", node_sh, "node.sh", "client", CLIENT_HOME])
        repository = (self._asked.model_repository or "").removeprefix(ON_NODE)
        # The image's tag keeps the releases of Triton apart in reports.
        tag = self._image and self._image.rpartition(":")[2]
        return Preparation(files=files, setup=setup, inputs=[repository], leaves_tables=True, revision=tag)

    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        return [self._client(placements[0], placements[-1].port), *map(self._server, placements[1:])]

    def reader(self, task: str) -> ClientLog | ServerLog:
        return ClientLog(task) if task == "client/0" else ServerLog(task)

    def rates(self, readers: Mapping[str, ClientLog]) -> Rates:
        """Return a rate only if there is exactly one measurement."""
        measurements = readers["client/0"].measurements
        if len(measurements) != 1:
            return Rates(None, {})
        (only,) = measurements
        return Rates(Rate(value=only["images_per_sec"], unit=IMAGES, stdev=only["stdev"], readings=only["passes"]), {})

    def extend_result(self, result: JobResult, read_log: ReadLog, spans: Spans) -> JobResult:
        client = ClientLog("client/0")
        for line in read_log(client.task):
            client.feed(line)
        findings = [*result.findings, *_split_batches(client.measurements)]
        return replace(result, measurements=client.measurements, findings=findings)

    def _client(self, placement: Placement, port: int) -> Task:
        asked, node = self._asked, placement.node
        flags = {
            "url": asked.url or f"127.0.0.1:{port}",
            "owns_server": int(not asked.url),
            "protocol": self._protocol,
            "models": asked.models,
            "batch_sizes": asked.batch_sizes or [1],
            "concurrency": asked.concurrency or [1],
            "images": node.staged_data or self._path_on_node("images", node),
            "scaling": asked.scaling,
            "classes": asked.classes,
            "passes": asked.passes,
            "num_batches": self._benchmark.num_batches,
            "num_warmup_batches": self._benchmark.num_warmup_batches,
            "start_timeout": self.given.job.start_timeout,
            "stall_timeout": self.given.job.stall_timeout,
            "tables": f"{node.folder}/{TABLES}",
        }
        lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in flags.items()}
        words = [f"--{name}={item}" for name in lists for item in dict.fromkeys(lists[name]) if item is not None]
        command = shlex.join(["exec", "python", f"{node.folder}/run_infer.py", *words])
        return placement.task(shell_argv(command, node.folder, node.address))

    def _server(self, placement: Placement) -> Task:
        repository, protocol = str(self._path_on_node("model_repository", placement.node)), self._protocol
        flags = [
            "--model-control-mode=explicit",
            f"--{protocol}-address=127.0.0.1",
            f"--{protocol}-port={placement.port}",
            f"--allow-{'grpc' if protocol == 'http' else 'http'}=false",
            "--allow-metrics=false",
            "--exit-timeout-secs=1",
        ]
        serve = ["serve", self._asked.server_command or "tritonserver", str(self._gpus), repository]
        argv = ("bash", f"{placement.node.folder}/{PACKAGE}/node.sh", *serve, *flags)
        # It waits silently, so it must not keep the idle switch from ending the node.
        return placement.task(argv, progress=NEVER)

    def _target(self, name: str, source: Path) -> str:
        return f"~/.launcher-infer/{self.given.run.run}/{name}/{source.name.replace(':', '_')}"

    def _path_on_node(self, name: str, node: NodeFacts) -> str | None:
        text = getattr(self._asked, name)
        if source := local_data(text):
            return str(source) if self._is_local else node.expand(self._target(name, source))
        return text and node.expand(text.removeprefix(ON_NODE).rstrip("/"))

    def _setting_problems(self) -> Iterator[str]:
        asked, run = self._asked, self.given.run
        if not (asked.url or asked.model_repository):
            yield "Give --model_repository, or --url for a server that already runs."
        if asked.url and (asked.model_repository or asked.server_command):
            yield "--url measures a server that runs. Leave out --model_repository and --server_command."
        if asked.url and not URL.fullmatch(asked.url):
            yield f"url={asked.url} must have the form [http|https|grpc|grpcs://]HOST:PORT."
        harmless = (*BENCHMARK_SETTINGS_USED, "benchmarks_dir")
        refused = [name for name in changed_settings(self._benchmark) if name not in harmless]
        if run.num_workers > 1:
            refused.append("num_workers")
        if run.num_ps:
            refused.append("num_ps")
        if refused:
            yield f"Inference does not use {', '.join(refused)}. It has --models and --batch_sizes."
        for name, most in {"batch_sizes": 65536, "concurrency": 256}.items():
            if wrong := [number for number in getattr(asked, name) if not 1 <= number <= most]:
                yield f"{name} cannot have {wrong[0]}: each must be from 1 to {most}."
        if asked.scaling != "NONE" and not asked.images:
            yield f"scaling={asked.scaling} needs IMAGES: synthetic input is not scaled."

    def _file_problems(self) -> Iterator[str]:
        asked = self._asked
        if folder := local_data(asked.model_repository):
            known = sorted(path.name for path in folder.glob("*/") if path.is_dir() and path.name[0] != ".")
            if not known:
                yield f"model_repository={asked.model_repository}: there is no model's folder in {folder}."
            elif unknown := [name for name in asked.models if name not in known]:
                hint = did_you_mean(unknown[0], known)
                yield f"There is no model {unknown[0]} in {folder}.{hint} It has: {', '.join(known)}."
        images = local_data(asked.images)
        if images and images.is_dir():
            names = (name for _, _, names in os.walk(images, followlinks=True) for name in names)
            if not any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
                yield f"There is no image in {images}: no file there ends in {', '.join(IMAGE_SUFFIXES)}."
        elif images and not images.is_file():
            yield f"There is no file or folder {images}. IMAGES may also be s3://BUCKET/PREFIX."


def _split_batches(measurements: Sequence[Measurement]) -> Iterator[Finding]:
    split = [measurement for measurement in measurements if measurement["requests_per_batch"] > 1]
    for model in dict.fromkeys(measurement["model"] for measurement in split):
        sizes = dict.fromkeys(str(measurement["batch_size"]) for measurement in split if measurement["model"] == model)
        message = (
            f"The figures of {model} at batch size {', '.join(sizes)} are those of smaller requests sent one after "
            "another, because the model does not take that many images at once. Raise its max_batch_size."
        )
        yield Finding("split_batch", "client/0", message)
