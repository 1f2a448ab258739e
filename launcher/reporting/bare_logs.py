"""Parse the output of tf_cnn_benchmarks or of the bundled benchmark, saved by anyone in any way."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from launcher.reporting.entries import ReportEntry, with_rate
from launcher.reporting.groups import SHAPE, key_of
from launcher.settings.masking import mask
from launcher.state.lines import plain_text
from launcher.telemetry.findings import bad_loss
from launcher.text_files import decode
from launcher.types import Failure, Finding, plural
from launcher.workloads.benchmark.log import BenchmarkLog
from launcher.workloads.benchmark.totals import check_total, total_rate
from launcher.workloads.logs import LONGEST_EVIDENCE, Step

BANNER = re.compile(r"TensorFlow:[ \t]+(?=\d\S*[ \t]*\n(?:.*\n){0,40}?.*Model:[ \t])|TensorFlow:  ")
LONGEST_BANNER = 20_000
LINE_STARTS = (BANNER.pattern, "Running warm up", "total images/sec: ", r"Traceback \(most recent call", "FATAL Flags")
"""Each starts a line, so whatever stands before it is a prefix."""
TOTAL = re.compile(r"total images/sec: .*")
LANDMARKS = (BANNER, TOTAL, re.compile("Done warm up"), re.compile("Running warm up"))
"""Each is searched for alone, which is many times faster."""
BANNER_LINE = re.compile(r"(?m)(?:^|[ \t])([A-Z][A-Za-z ]{3,15}):[ \t]+(\S.*)")
COMMAND_LINE = re.compile(r"tf_cnn_benchmarks\.py +((?:\\\n *)?--(?:.*\\\n)*.*)")
FLAG = re.compile(r"--(\w+)(?:[= ]([^\s\\-][^\s\\]*))?")
FLAGS_WITH_COLUMNS = (
    "model",
    "batch_size",
    "num_gpus",
    "use_fp16",
    "job_name",
    "task_index",
    "ps_hosts",
    "worker_hosts",
)
FINAL_ACCURACY = re.compile(r"Done with training(?s:.*)Accuracy @ 1")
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
    return plain_text(decode(path.read_bytes()))


def is_benchmark_log(text: str) -> bool:
    has_crashed = "FATAL Flags parsing" in text or ("tf_cnn_benchmarks" in text and "Traceback (most" in text)
    return "images/sec: " in text or has_crashed or bool(BANNER.search(text))


def parse_logs(path: str, text: str) -> Iterator[tuple[ReportEntry, TimedSteps]]:
    """Yield each run of the benchmark in the file."""
    text = _without_prefix(text.replace("\xa0", " "))  # Web pages and mail have these for spaces.
    return (_parse(path, text[start:end]) for start, end in pairwise([*_run_starts(text), len(text)]))


def _run_starts(text: str) -> Iterator[int]:
    """Yield where each run begins. TensorFlow names the GPUs before the banner, so that is after the total before."""
    yield 0
    ranks = 1  # Under Horovod, each rank prints a banner and a total.
    banners = totals = total_end = 0
    for found in sorted((found for mark in LANDMARKS for found in mark.finditer(text)), key=re.Match.start):
        is_banner = found.re is BANNER
        if found.re is TOTAL:
            totals, total_end = totals + 1, found.end()
            continue
        # Steps after a total begin a run whose banner was cut away, unless other ranks are still at work.
        if (totals and (is_banner or totals >= ranks or banners < ranks)) or (is_banner and banners >= ranks):
            yield total_end if totals else found.start()
            ranks, banners, totals = 1, 0, 0
        if is_banner:
            banners += 1
            ranks = _ranks(_banner(text[found.start() : found.start() + LONGEST_BANNER]))


def _ranks(banner: dict[str, str]) -> int:
    whole, batch = _global_batch(banner), int(banner.get("per device", 0))
    is_horovod = banner.get("Variables") == "horovod"
    return max(whole // batch, 1) if is_horovod and whole and batch else 1


def _global_batch(banner: dict[str, str]) -> int | None:
    found = re.match(r"\d+", banner.get("Batch size", ""))
    return int(found[0]) if found else None


def _banner(text: str) -> dict[str, str]:
    """Return the values of the first banner by label."""
    if not (found := BANNER.search(text)):
        return {}
    head = text[found.start() : found.start() + LONGEST_BANNER].partition("==========")[0]
    banner = {label: value.strip() for label, value in BANNER_LINE.findall(head)}
    return {**banner, "per device": batch[1]} if (batch := DEVICE_BATCH.search(head)) else banner


def merge_ranks(entries: Iterable[ReportEntry]) -> list[ReportEntry]:
    """Keep one of the logs that the ranks of a Horovod run wrote. They follow each other, with nearly one total."""
    merged: list[ReportEntry] = []
    ranks_left = 0
    for entry in entries:
        last = merged[-1] if merged else entry
        is_alike = key_of(entry, SHAPE) == key_of(last, SHAPE) if ranks_left else False
        if is_alike and math.isclose(entry.throughput or 0, last.throughput or 0, rel_tol=0.01):
            ranks_left -= 1
        else:
            merged.append(entry)
            ranks_left = (entry.devices or 1) - 1 if entry.variable_update == "horovod" and entry.task_index == 0 else 0
    return merged


def only_serves(text: str) -> bool:
    """Return whether this is the log of a ps, or of a worker under a controller. Those have no result."""
    return ("Running parameter server" in text or "Starting worker " in text) and "images/sec" not in text


def _without_prefix(text: str) -> str:
    """Strip a prefix that has the same shape on every line, such as a pod's name, a time or a line number."""
    at = next((found.start() for start in LINE_STARTS if (found := re.search(start, text))), 0)
    if not (prefix := text[text.rfind("\n", 0, at) + 1 : at]).strip() or len(prefix) > 200:
        return text
    words = prefix.rstrip(" ")
    shape = re.sub(r"\w+", r"\\w+", re.escape(words).replace(r"\ ", " "))  # Any word may stand for a word,
    shape = re.sub(" +", " *", shape)  # and padding may vary.
    stripped, count = re.subn(f"(?m)^{shape} {{0,{len(prefix) - len(words)}}}", "", text)
    return stripped if count >= text.count("\n") / 2 else text


def _parse(path: str, text: str) -> tuple[ReportEntry, TimedSteps]:
    log, steps, totals = BenchmarkLog("The benchmark"), [], []
    for line in (line for line in text.split("\n") if "images/sec: " in line):
        stamp = UNIX_TIME.search(line)
        steps += [(float(stamp[1]) if stamp else None, step) for step in log.read_steps([line])]
        if "total images/sec: " in line and log.total is not None:
            totals.append(log.total)
    banner = _banner(text)
    entry = ReportEntry(path=path, source="log", status="incomplete", workload="tf_cnn_benchmarks")
    entry = _with_command_line(_with_banner(entry, text, banner) if banner else entry, text)
    log.device_batch, log.total = entry.batch_size, totals[0] if totals else None
    entry = replace(entry, findings=list(bad_loss("", ((step.step or 0, step.loss) for _, step in steps))))
    entry = _with_size(entry, banner, log)
    if len(totals) == 1 < _ranks(banner):
        entry = replace(entry, task_index=0)  # It is one rank's log.
    failure: Failure | None
    if len(totals) > _ranks(banner) and (steps or banner or len(set(totals)) > 1):
        message = "The file mixes the lines of several tasks. Save each task's log by itself."
        failure = Failure("bogus_result", None, message)
    elif entry.mode == "train and evaluate" and FINAL_ACCURACY.search(text):
        return replace(entry, status="succeeded"), steps  # In this mode the benchmark prints no total for the training.
    elif log.total is None:
        failure = _cause(log, text)
    else:
        failure = _check_total(log, entry, banner)
    if failure:
        return replace(entry, status="failed", failure=replace(failure, task=None)), steps
    if log.total is None:
        return entry, steps
    last = log.last_step
    share = last.uncertainty / last.rate if last and last.rate > 0 else math.nan
    uncertainty = round(share * log.total, 3) if math.isfinite(share) else None
    return replace(with_rate(entry, total_rate(log)), uncertainty=uncertainty), steps


def _with_banner(entry: ReportEntry, text: str, banner: dict[str, str]) -> ReportEntry:
    gpu = GPU_NAME.search(text)
    system = gpu[1] if gpu else None
    devices, dataset = banner.get("Devices", ""), banner.get("Dataset")
    task = re.search(r"task:(\d+)", devices)
    options = {
        "optimizer": banner.get("Optimizer", "sgd").replace("sgd", ""),
        "xla": "XLA" in banner.get("Precision", ""),
        "asynchronous": banner.get("Sync") == "False",
        "data_name": dataset and re.match(r"(cifar10|coco|librispeech)?", dataset)[0],  # type: ignore[index]
    }
    return replace(
        entry,
        workload="cnn" if "Shapes" in banner else entry.workload,
        model=banner.get("Model"),
        batch_size=int(banner["per device"]) if "per device" in banner else None,
        precision=banner.get("Precision", "").partition(",")[0] or None,
        mode=_mode(banner["Mode"].lower()) if "Mode" in banner else None,
        data=dataset and ("synthetic" if "synthetic" in dataset else "real"),
        distortions="distorted" in (dataset or ""),
        options={name: value for name, value in options.items() if value},
        system="CPU" if "cpu:" in devices.lower() else system,
        tensorflow=banner.get("TensorFlow"),
        revision=banner.get("Revision"),
        variable_update=banner.get("Variables"),
        devices=devices.count(",") + 1 if devices else None,
        task_index=int(task[1]) if task else None,
    )


def _mode(text: str) -> str:
    """Revisions spell it as `forward only`, `forward-only` or `BenchmarkMode.FORWARD_ONLY`, and the others likewise."""
    if "eval" in text:
        return "train and evaluate" if "train" in text else "evaluation"
    return "inference" if "forward" in text else "train"


def _with_command_line(entry: ReportEntry, text: str) -> ReportEntry:
    """Add what a pasted command says and the banner does not."""
    if not (command := COMMAND_LINE.search(text)):
        return entry
    flags = {name: value or "true" for name, value in FLAG.findall(command[1])}
    is_half = flags.get("use_fp16", "false").lower() in ("true", "1")
    others = " ".join(f"--{name}={value}" for name, value in sorted(flags.items()) if name not in FLAGS_WITH_COLUMNS)
    batch, gpus = flags.get("batch_size", ""), flags.get("num_gpus", "1")
    return replace(
        entry,
        model=entry.model or flags.get("model"),
        batch_size=entry.batch_size or (int(batch) if batch.isdecimal() else None),
        devices=entry.devices or (int(gpus) if gpus.isdecimal() else None),
        precision=entry.precision or ("fp16" if is_half else "fp32"),
        options={**entry.options, "flags": mask(others)} if others else entry.options,
    )


def _with_size(entry: ReportEntry, banner: dict[str, str], log: BenchmarkLog) -> ReportEntry:
    """Add the number of workers, from the banner's global batch or from the total. Each is a check on the other."""
    last, by_total = log.last_step, None
    if last and log.total is not None:
        by_total = max(round(log.total / max(last.rate, 0.1)), 1) if 0 < log.total < math.inf else 1
    whole = _global_batch(banner)
    if not (whole and entry.batch_size and entry.devices):
        return _with_workers(entry, by_total) if by_total else entry
    if entry.variable_update == "distributed_all_reduce":  # A controller lists every worker's devices.
        workers = len(set(re.findall(r"task:?\d+", banner["Devices"])))
        return replace(entry, workers=workers, global_batch=whole)
    by_banner, rest = divmod(whole, entry.batch_size * entry.devices)
    is_in_cluster = entry.task_index is not None
    if by_banner == 1 and is_in_cluster and "Num batches" not in banner:
        # In 2017 a cluster's banner gave the batch of one worker as the global one.
        return _with_workers(entry, by_total) if by_total else entry
    if not rest and (is_in_cluster or by_banner in (1, by_total)):
        return _with_workers(entry, by_banner)
    said = f"{whole} global, {entry.batch_size} per device, {plural(entry.devices, 'device')}"
    message = f"The banner contradicts itself ({said}), and the rates do not explain that. Its batch size is not used."
    findings = [*entry.findings, Finding("inconsistent_banner", "", message)]
    entry = replace(entry, batch_size=None, options={**entry.options, "banner": said}, findings=findings)
    return _with_workers(entry, by_total) if is_in_cluster and by_total else _with_workers(entry, 1)


def _with_workers(entry: ReportEntry, workers: int) -> ReportEntry:
    devices = entry.devices and entry.devices * workers
    global_batch = devices and entry.batch_size and devices * entry.batch_size
    return replace(entry, workers=workers, devices=devices, global_batch=global_batch)


def _check_total(log: BenchmarkLog, entry: ReportEntry, banner: dict[str, str]) -> Failure | None:
    """Return why the total cannot be right, if it cannot."""
    assert log.total is not None
    # An evaluation has no training steps, and of a pasted log all but the total may be cut away.
    if not log.last_step and (entry.mode == "evaluation" or not banner) and 0 < log.total < math.inf:
        return None
    if (failure := log.check_finished()) or not (log.last_step and entry.workers) or "asynchronous" in entry.options:
        return failure
    is_from_december_2017 = "Layout optimizer" in banner and "Num batches" not in banner
    if is_from_december_2017 and entry.workers > 1 and math.isqrt(entry.workers) ** 2 == entry.workers:
        return log.bogus_total("Revisions of December 2017 multiplied it by the number of workers twice.")
    trainers = {"horovod": entry.devices or 1, "distributed_all_reduce": 1}
    return check_total(log, [log.last_step.rate] * trainers.get(str(entry.variable_update), entry.workers))


def _cause(log: BenchmarkLog, text: str) -> Failure | None:
    """Return why a log has no total, or None if it just stops. An error that the benchmark survived is no cause."""
    survived = max(0, *map(text.rfind, ("images/sec: ", "Running warm up", "TensorFlow: ")))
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
