"""The first look at a node and its links, and the second look at whatever seemed slow."""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median_high
from typing import Any

from .gauges import Disk, core_share, unwritten_mib
from .peers import FAILURES, Peers
from .records import describe_error, emit

ROUNDS = 4
"""In round r, node i meets node r - i. So all pairs of a round work at once, and each node has 3 or 4 partners."""
NEIGHBOUR_ROUNDS = 16
"""The partners of so many rounds are asked how they fare, which also shows that they can be reached."""
SECOND_LOOKS = 3
SUSPECT_SHARE = 0.6
SLOW_EBS_MIB = 60
POLL_SECONDS = 0.2


def partners(index: int, count: int, rounds: int) -> list[int]:
    return [(number - index) % count for number in range(rounds) if (number - index) % count != index]


def read_gauges(peers: Peers, folders: dict[str, str]) -> None:
    """Measure the node's core and the disks that hold these folders, which are given by name."""

    def read(gauge: str) -> float:
        reading = peers.gauges[gauge]()
        peers.note(gauge, reading)
        emit("gauge", gauge=gauge, reading=reading)
        return reading

    with peers.turn:
        peers.gauges["core"] = core_share
        read("core")
        for name, folder in folders.items():
            try:
                disk = Disk(folder)
                emit("disk", disk=name, is_ebs=disk.is_ebs, unwritten_mib=unwritten_mib())
                for gauge, measure in ((f"write {name}", disk.write), (f"read {name}", disk.read)):
                    peers.gauges[gauge] = measure
                    if read(gauge) < SLOW_EBS_MIB and disk.is_ebs:  # It is judged even without a peer.
                        read(gauge)
            except OSError as error:
                emit("disk_error", disk=name, errno=error.errno, error=describe_error(error))


def await_stage(
    peers: Peers, neighbours: Sequence[int], stage: int, until: float
) -> tuple[dict[int, Any], dict[int, str]]:
    """Wait until the neighbours have reached the stage. Return the status of those that answered, and the errors."""
    statuses: dict[int, Any] = {}
    errors: dict[int, str] = {}

    def ask(peer: int) -> None:
        failures = 0
        while True:
            try:
                statuses[peer], failures = peers.status_of(peer), 0
            except FAILURES as error:
                errors[peer], failures = describe_error(error), failures + 1
                if stage and failures > 1:  # It has answered before, so it has ended or hangs.
                    statuses.pop(peer, None)
                    return
            if statuses.get(peer, {}).get("stage", -1) >= stage or time.monotonic() > until:
                return
            time.sleep(POLL_SECONDS)

    peers.status["stage"] = stage
    with ThreadPoolExecutor(NEIGHBOUR_ROUNDS) as pool:
        list(pool.map(ask, neighbours))
    return statuses, {peer: error for peer, error in errors.items() if peer not in statuses}


def look_again(peers: Peers, statuses: dict[int, Any], until: float) -> None:
    """Measure again what is far below the neighbours' readings, now with the neighbours that did well."""
    for name in list(peers.status["best"]):
        readings = {peer: status["best"][name] for peer, status in statuses.items() if name in status["best"]}
        if not readings:
            continue
        usual = median_high(readings.values())
        good = [peer for peer, reading in readings.items() if reading >= usual]
        for look in range(SECOND_LOOKS):
            if peers.status["best"][name] >= _good_enough(name, usual) or time.monotonic() > until:
                break
            partner = good[(peers.index + look) % len(good)]
            if name not in peers.gauges:
                peers.test_link(partner)
            elif _keeps_up(peers, partner, name):
                break
    _retest_slow_pairs(peers, statuses, until)


def _keeps_up(peers: Peers, partner: int, gauge: str) -> bool:
    with suppress(*FAILURES):
        own, theirs = peers.side_by_side(partner, gauge)
        emit("gauge", gauge=gauge, reading=own, partner=partner, partner_reading=theirs)
        return own >= _good_enough(gauge, theirs)
    return False


def _good_enough(name: str, peers_reading: float) -> float:
    """A healthy node gets a whole core, so a peer's bad moment is no excuse for getting less."""
    return SUSPECT_SHARE * (1 if name == "core" else peers_reading)


def _retest_slow_pairs(peers: Peers, statuses: dict[int, Any], until: float) -> None:
    """Measure again each link that was slow although both its nodes were fast with others."""
    for peer, gbit in list(peers.slowest_links.items()):
        if peers.index < peer and peer in statuses and time.monotonic() < until:
            ends = (peers.status, statuses[peer])
            if gbit < min(end["best"].get(way, 0) for end in ends for way in ("send", "receive")) / 4:
                peers.test_link(peer)
