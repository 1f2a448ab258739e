"""The ceiling that the parameter servers' network puts on a job's speed."""

from collections.abc import Sequence

from launcher.events import Alert, Event, Note
from launcher.providers.ec2.catalog import Catalog, InstanceType
from launcher.types import Slot

SLOW_STEP_SECONDS = 0.25
"""A rule of thumb: transfers that take longer than this in each step keep today's GPUs waiting."""
FASTER_TYPES = {
    "x86_64": ("c6in.large", "c6in.xlarge", "c6in.2xlarge", "c6in.4xlarge", "c6in.8xlarge", "c6in.16xlarge"),
    "arm64": ("c7gn.large", "c7gn.xlarge", "c7gn.2xlarge", "c7gn.4xlarge", "c7gn.8xlarge"),
}


def ps_ceiling(catalog: Catalog, ps_type: str, slots: Sequence[Slot]) -> tuple[float, Event] | None:
    """Return the cluster's highest images/sec and a remark on it, if the model is known and the ps have own nodes."""
    traffic = next((slot.traffic for slot in slots if slot.traffic and slot.node == slot.name), None)
    current = traffic and catalog.find(ps_type)
    if not (traffic and current and current.baseline_gbit):
        return None

    def step_seconds(candidate: InstanceType) -> float:
        return traffic.bytes * 8 / ((candidate.baseline_gbit or 0) * 1e9)

    def ceiling(candidate: InstanceType) -> float:
        return traffic.images / step_seconds(candidate)

    sustained = f"at the {current.baseline_gbit:g} Gbit/s that a {ps_type} sustains"
    text = f"The ps allow at most {ceiling(current):,.0f} images/sec, {sustained}."
    if step_seconds(current) <= SLOW_STEP_SECONDS or not any(slot.gpus for slot in slots):
        return ceiling(current), Note(text)
    better = None
    for name in FASTER_TYPES[current.architecture]:
        found = catalog.find(name)
        if found and (found.baseline_gbit or 0) > current.baseline_gbit:
            better = found
            if step_seconds(found) <= SLOW_STEP_SECONDS:
                break
    remedy = f"--ps_type={better.name} allows {ceiling(better):,.0f} images/sec, and a" if better else "A"
    text += f" The GPUs will probably wait for them.\n{remedy} higher --num_ps spreads the load."
    return ceiling(current), Alert(text)
