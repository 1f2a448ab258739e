"""What payload/sampler.py says of a node: its hardware, and the samples in its log."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.state.home import FORMAT
from launcher.telemetry.gpu_tools import Gpu, parse_gpus

Sample = Mapping[str, Any]
"""A line of the log, with a list of Gpu for its `gpus`."""


def read_samples(path: Path) -> Iterator[Sample]:
    """None if there is no log, or only a later release can read it. A line that is cut off is left out."""
    with suppress(OSError), path.open("rb") as log:
        for line in log:
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                sample = json.loads(line)
                if sample.get("format", FORMAT) > FORMAT:
                    return
                yield {**sample, "time": float(sample["time"]), "gpus": parse_gpus(sample.get("gpus"))}


def hardware(described: Mapping[str, Any], gpus_used: int) -> dict[str, Any]:
    """For the job's record. It lists only the GPUs that the job uses."""
    labels = {gpu.number: gpu for gpu in parse_gpus(described["gpu_names"])}
    gpus = _visible(parse_gpus(described["gpus"]), described["visible_gpus"])[:gpus_used]
    return {
        **{name: described[name] for name in ("machine", "kernel", "cpu", "cores", "memory_mib")},
        "driver": next((labels.get(gpu.number, gpu).driver for gpu in gpus), None),
        "gpus": [
            {
                "number": gpu.number,
                "uuid": gpu.uuid,
                "name": labels.get(gpu.number, gpu).name,
                "memory_mib": None if gpu.is_split else gpu.memory_mib,
            }
            for gpu in gpus
        ],
    }


def _visible(gpus: list[Gpu], variable: str | None) -> list[Gpu]:
    if variable is None:
        return gpus
    names = [name.strip() for name in variable.split(",") if name.strip()]
    return [gpu for name in names for gpu in gpus if name == str(gpu.number) or (gpu.uuid or "").startswith(name)]
