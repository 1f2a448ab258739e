"""Parse the output of tf_cnn_benchmarks or of the bundled benchmark, saved by anyone in any way."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from launcher.display.text import ESCAPE_SEQUENCE
from launcher.reporting.entries import ReportEntry
from launcher.telemetry.findings import nan_loss
from launcher.text_files import decode
from launcher.types import Failure
from launcher.workloads.benchmark.log import TOTAL, BenchmarkLog
from launcher.workloads.benchmark.totals import check_total
from launcher.workloads.logs import LONGEST_EVIDENCE, Step, step_in

BANNER = "TensorFlow:  "
LANDMARKS = (BANNER, "Running warm up", "total images/sec: ", "Traceback (most recent call last)", "FATAL Flags")
"""Each starts a line, so whatever stands before it is a prefix."""
BANNER_LINE = re.compile(r"(?m)(?:^|[ \t])([A-Z][A-Za-z ]{3,15}): +(\S.*)")
DEVICE_BATCH = re.compile(r"(\d+)(?:\.0)? per device")
GPU_NAME = re.compile(r"name: (.+?)(?:, pci bus id| major:| computeCapability|  )")
RAISED = re.compile(r"[\w.]*(Error|Exception)(:|$)|FATAL ")
ERROR_WORDS = ("rror", "xception", "FATAL", "navailable", "UNAVAILABLE", "requires shapes")
"""Only lines with one of these are searched for failure patterns, which is slow."""
UNIX_TIME = re.compile(r" (\d{10})\s*$")
TimedSteps = list[tuple[float | None, Step]]
"""A step has a time if Lambda's scripts added it."""


def read_text(path: Path) -> str:
    """Return a file's text with Unix line endings and without colours."""
    text = decode(path.read_bytes())
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return ESCAPE_SEQUENCE.sub("", text) if "\x1b" in text else text


def is_benchmark_log(text: str) -> bool:
    has_crashed = "FATAL Flags parsing" in text or ("tf_cnn_benchmarks" in text and "Traceback (most" in text)
    return BANNER in text or "images/sec: " in text or has_crashed


def parse_logs(path: str, text: str) -> Iterator[tuple[ReportEntry, TimedSteps]]:
    """Yield each run of the benchmark in the file."""
    text = _without_prefix(text)
    banners = [found.start() for found in re.finditer(BANNER, text)]
    cuts = [0]
    for earlier, banner in pairwise([0, *banners]):
        # TensorFlow names the GPUs before the banner, so a run begins where the one before has printed its total.
        if total := TOTAL.search(text, earlier, banner):
            cuts.append(total.end())
        elif banner != banners[0]:
            cuts.append(banner)
    return (_parse(path, text[start:end]) for start, end in pairwise([*cuts, len(text)]))


def only_serves(text: str) -> bool:
    """Return whether this is the log of a ps, or of a worker under a controller. Those have no result."""
    return ("Running parameter server" in text or "Starting worker " in text) and "images/sec" not in text


def _without_prefix(text: str) -> str:
    """Strip a prefix that has the same shape on every line, such as a pod's name, a time or a line number."""
    at = next((offset for offset in map(text.find, LANDMARKS) if offset >= 0), 0)
    if not (prefix := text[text.rfind("\n", 0, at) + 1 : at]).strip() or len(prefix) > 200:
        return text
    words = prefix.rstrip(" ")
    shape = re.sub(r"\w+", r"\\w+", re.escape(words).replace(r"\ ", " "))  # Any word may stand for a word,
    shape = re.sub(" +", " *", shape)  # and padding may vary.
    stripped, count = re.subn(f"(?m)^{shape} {{0,{len(prefix) - len(words)}}}", "", text)
    return stripped if count >= text.count("\n") / 2 else text


def _parse(path: str, text: str) -> tuple[ReportEntry, TimedSteps]:
    log, steps = BenchmarkLog("The benchmark"), []
    rate_lines = [line for line in text.split("\n") if "images/sec: " in line]
    for line in rate_lines:
        if step := step_in(line, log):
            stamp = UNIX_TIME.search(line)
            steps.append((float(stamp[1]) if stamp else None, step))
    head = text.partition(BANNER)[2][:20_000].partition("==========")[0]
    banner = {label: value.strip() for label, value in BANNER_LINE.findall(BANNER + head)} if head else {}
    entry = ReportEntry(path=path, source="log", status="incomplete", workload="tf_cnn_benchmarks")
    if banner:
        entry = _with_banner(entry, text, head, banner)
    log.device_batch = entry.batch_size
    last = log.last_step
    failure: Failure | None
    if sum("total images/sec: " in line for line in rate_lines) > 1:
        message = "The file mixes the lines of several tasks. Save each task's log by itself."
        failure = Failure("bogus_result", None, message)
    elif log.total is None:
        failure = _cause(log, text)
    else:
        if last and not entry.workers:  # Only the total tells how many there were.
            ratio = log.total / max(last.images_per_sec, 0.1) if 0 < log.total < math.inf else 1
            entry = _with_workers(entry, max(round(ratio), 1))
        failure = _check_total(log, entry, banner)
    entry = replace(entry, findings=list(nan_loss("", ((step.step, step.loss) for _, step in steps))))
    if failure:
        entry = replace(entry, status="failed", failure=replace(failure, task=None))
    elif log.total is not None:
        share = last.uncertainty / last.images_per_sec if last and last.images_per_sec > 0 else math.nan
        uncertainty = round(share * log.total, 3) if math.isfinite(share) else None
        entry = replace(entry, status="succeeded", images_per_sec=log.total, uncertainty=uncertainty)
    return entry, steps


def _with_banner(entry: ReportEntry, text: str, head: str, banner: dict[str, str]) -> ReportEntry:
    gpu = GPU_NAME.search(text)
    system = gpu[1] if gpu else None
    mode = "inference" if banner.get("Mode", "").startswith("forward") else "train"
    devices, dataset = banner.get("Devices", ""), banner.get("Dataset")
    batch, task = DEVICE_BATCH.search(head), re.search(r"task:(\d+)", devices)
    whole = re.match(r"\d+", banner.get("Batch size", ""))
    options = {
        "optimizer": banner.get("Optimizer", "sgd").replace("sgd", ""),
        "xla": "XLA" in banner.get("Precision", ""),
        "asynchronous": banner.get("Sync") == "False",
        "data_name": dataset and re.match(r"(cifar10|coco|librispeech)?", dataset)[0],  # type: ignore[index]
    }
    entry = replace(
        entry,
        workload="cnn" if "Shapes" in banner else entry.workload,
        model=banner.get("Model"),
        batch_size=int(batch[1]) if batch else None,
        precision=banner.get("Precision", "").partition(",")[0] or None,
        mode=mode if "Mode" in banner else None,
        data=dataset and ("synthetic" if "synthetic" in dataset else "real"),
        distortions="distorted" in (dataset or ""),
        options={name: value for name, value in options.items() if value},
        system="CPU" if "cpu:" in devices.lower() else system,
        tensorflow=banner.get("TensorFlow"),
        variable_update=banner.get("Variables"),
        devices=devices.count(",") + 1 if devices else None,
        task_index=int(task[1]) if task else None,
    )
    if not (whole and entry.batch_size and entry.devices):
        return entry
    if entry.variable_update == "distributed_all_reduce":  # A controller lists every worker's devices.
        return replace(entry, workers=len(set(re.findall(r"task:?\d+", devices))), global_batch=int(whole[0]))
    workers = max(int(whole[0]) // (entry.batch_size * entry.devices), 1) if task else 1
    # In 2017 a cluster's banner gave the batch of one worker as the global one.
    return entry if workers == 1 and task and "Num batches" not in banner else _with_workers(entry, workers)


def _with_workers(entry: ReportEntry, workers: int) -> ReportEntry:
    devices = entry.devices and entry.devices * workers
    global_batch = devices and entry.batch_size and devices * entry.batch_size
    return replace(entry, workers=workers, devices=devices, global_batch=global_batch)


def _check_total(log: BenchmarkLog, entry: ReportEntry, banner: dict[str, str]) -> Failure | None:
    """Return why the total cannot be right, if it cannot."""
    assert log.total is not None
    if not (banner or log.last_step) and 0 < log.total < math.inf:  # All but the total was cut away.
        return None
    if (failure := log.check_finished()) or not (log.last_step and entry.workers) or "asynchronous" in entry.options:
        return failure
    is_from_december_2017 = "Layout optimizer" in banner and "Num batches" not in banner
    if is_from_december_2017 and entry.workers > 1 and math.isqrt(entry.workers) ** 2 == entry.workers:
        return log.bogus_total("Revisions of December 2017 multiplied it by the number of workers twice.")
    trainers = {"horovod": entry.devices or 1, "distributed_all_reduce": 1}
    return check_total(log, [log.last_step.images_per_sec] * trainers.get(str(entry.variable_update), entry.workers))


def _cause(log: BenchmarkLog, text: str) -> Failure | None:
    """Return why a log has no total, or None if it just stops. An error that the benchmark survived is no cause."""
    survived = max(0, *map(text.rfind, ("images/sec: ", "Running warm up", BANNER)))
    suspects = dict.fromkeys(line for line in text[survived:].split("\n") if any(map(line.__contains__, ERROR_WORDS)))
    for line in suspects:
        log.feed(line)
    raised = [line[:LONGEST_EVIDENCE] for line in suspects if RAISED.match(line)][-1:]
    if not raised:
        return log.alarm()
    failure = log.explain_exit(1)
    if failure.kind == "task_died":
        return Failure(failure.kind, None, "The benchmark crashed.", tuple(raised))
    return replace(failure, lines=tuple(raised))
