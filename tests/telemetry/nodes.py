"""Nodes with made-up samples in the sampler's format."""

import json
import tempfile
from pathlib import Path

from launcher.telemetry.nodes import SampledNode
from launcher.telemetry.samples import read_samples
from launcher.telemetry.usage import node_usage

HEADER = "index, temperature.gpu, utilization.gpu [%], clocks.current.sm [MHz], clocks.max.sm [MHz], {}.active"


def node(name, *, count=40, gpu=None, task=(), hardware=(), unsent=(), unread=0, phases="", **readings):
    """`unsent` and `unread` are shares of the time. `phases` repeats to give ten stack samples a second."""
    waited = {peer: round(100 * share) for peer, share in dict(unsent).items()}
    sample = {"cpu_percent": 30, "queues": {"polls": 100, "unsent": waited, "unread": 100 * unread}, **readings}
    sample["tasks"] = {name: {"running": 1, "waiting": 0.02, "stopped": False, **dict(task)}}
    if gpu is not None:
        row = {"heat": 70, "busy": "97 %", "clock": 1200, "why": "0x0000000000000004", **gpu}
        line = "0, {heat}, {busy}, {clock} MHz, 1590 MHz, {why}".format(**row)
        sample["gpus"] = f"{HEADER.format(gpu.get('field', 'clocks_event_reasons'))}\n{line}"
    recording = {"task": name, "index": 0, "phases": (phases * 10)[:10]}
    samples = [
        {"time": time, "stacks": [{**recording, "since": time, "until": time + 1}], **sample} for time in range(count)
    ]
    with tempfile.NamedTemporaryFile("w") as log:
        print(*map(json.dumps, samples), '{"time": 9', sep="\n", file=log, flush=True)
        usage = node_usage(list(read_samples(Path(log.name))), (0, count), [0])
    return SampledNode(name=name, address=name, usage=usage, hardware={"cores": 4, "machine": name, **dict(hardware)})


def workers(*options):
    return [node(f"worker/{index}", **own) for index, own in enumerate(options)]
