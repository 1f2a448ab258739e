"""Judge what each node measured by itself: whether it finished, its share of a core, and its disks."""

import errno
import json
from contextlib import suppress
from statistics import median_high
from typing import Any

from launcher.workloads.check.log import CheckLog
from launcher.workloads.check.outcome import Outcome, listed, rounded

STARVED_SHARE = 0.4
"""Two healthy processes on one busy machine can differ by half, if only one has a core to itself."""
SLOW_DISK_SHARE = 0.25
GOOD_DISK_MIB = 100
"""A disk that gives about what a gp3 volume does is healthy, however fast the others are."""
GP3_MIB = 125
CORES_FOR_GP3 = 4
"""A smaller instance may be unable to sustain what its volume could."""
LEAST_LOOKS = 2
BUSY_DISK_MIB = 256
"""With this much waiting to be written, as after an installation, the check gets only a part of the disk."""


def description(log: CheckLog) -> dict[str, Any]:
    """Return what payload/hardware.py says about the node."""
    with suppress(ValueError):
        return dict(json.loads(log.last("hardware").get("described", "")))
    return {}


def judge_nodes(outcome: Outcome) -> None:
    for log in outcome.logs:
        outcome.figures[log.node] |= {"core_share": rounded(_best(log, "core")), "disks": _disk_figures(log)}
        # On a starved node everything is slow, so that is all there is to say.
        if lag := _lag(outcome, log, "core", STARVED_SHARE):
            own, theirs, partners = lag
            message = (
                f"{log.node} is starved of CPU: a busy thread got {own:.0%} of a core, and {theirs:.0%} on {partners} "
                "at the same time. Look for another program or a CPU limit there."
            )
            outcome.blame(log.node, "starved_node", message)
        elif not log.find("done"):
            outcome.blame(log.node, "hung_node", log.describe_hang())
        else:
            _judge_disks(outcome, log)


def _judge_disks(outcome: Outcome, log: CheckLog) -> None:
    for record in log.find("disk_error"):
        if record["errno"] in (errno.EIO, errno.EROFS):
            outcome.blame(log.node, "disk_error", f"The {record['disk']} disk of {log.node} fails: {record['error']}.")
        else:
            outcome.skip(f"The {record['disk']} disk", record["error"], log.node)
    for disk in log.find("disk"):
        for way in ("write", "read"):
            gauge = f"{way} {disk['disk']}"
            best = _best(log, gauge)
            if best is None or best >= GOOD_DISK_MIB:
                continue
            slow = f"The {disk['disk']} disk of {log.node} is slow: it {way}s {best:.3g} MiB/s"
            is_like_gp3 = disk["is_ebs"] and description(log).get("cores", 0) >= CORES_FOR_GP3
            if disk["unwritten_mib"] >= BUSY_DISK_MIB:
                outcome.skip(f"Judging the {disk['disk']} disk", "earlier files were still being written", log.node)
            elif lag := _lag(outcome, log, gauge, SLOW_DISK_SHARE):
                outcome.blame(log.node, "slow_disk", f"{slow}, against {lag[1]:.0f} on {lag[2]} at the same time.")
            elif is_like_gp3 and best < SLOW_DISK_SHARE * GP3_MIB:
                outcome.blame(log.node, "slow_disk", f"{slow}, and an EBS volume of type gp3 gives {GP3_MIB}.")


def _lag(outcome: Outcome, log: CheckLog, gauge: str, share: float) -> tuple[float, float, str] | None:
    """Return the node's reading, its partners', and their names, if it fell behind when they went side by side.

    One good reading clears it. A look in which the partner was slow too says nothing.
    """
    looks = [record for record in log.find("gauge", gauge=gauge) if "partner" in record]
    behind = [look for look in looks if look["reading"] < share * look["partner_reading"]]
    if len(behind) < LEAST_LOOKS:
        return None
    if max(look["reading"] for look in looks) >= share * max(look["partner_reading"] for look in looks):
        return None
    own, theirs = (median_high(look[name] for look in behind) for name in ("reading", "partner_reading"))
    return own, theirs, listed(outcome.logs[look["partner"]].node for look in behind)


def _best(log: CheckLog, gauge: str) -> float | None:
    return max((record["reading"] for record in log.find("gauge", gauge=gauge)), default=None)


def _disk_figures(log: CheckLog) -> dict[str, dict[str, float | None]]:
    return {
        name: {f"{way}_mib_per_sec": rounded(_best(log, f"{way} {name}")) for way in ("write", "read")}
        for name in (record["disk"] for record in log.find("disk"))
    }
