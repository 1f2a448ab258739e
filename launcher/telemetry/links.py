"""Find the links at their limit. The evidence is data that waits in its sender although the receiver is ready."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from launcher.telemetry.nodes import NEAR_LIMIT, SampledNode, is_crowded, machines
from launcher.types import Finding

AT_LIMIT_SHARE = 0.6
SLOWER_SHARE = 0.2
"""A smaller backlog counts too, where other links have next to none or the link is known to be near its limit."""
FEWEST_QUEUE_SAMPLES = 8
BURSTING = 1.1
"""A node that moves this many times its type's baseline is on burst bandwidth."""
Backlogs = dict[tuple[str, str], float]
"""By sender and receiver, the share of the samples in which data waited for the network."""


def backlogs(nodes: Sequence[SampledNode]) -> Backlogs:
    """Return the links that ever had a backlog. Within a crowded machine, data waits only for a core."""
    crowded = {node.name: machine[0].name for machine in filter(is_crowded, machines(nodes)) for node in machine}
    sampled = {
        node.address: node
        for node in nodes
        if node.usage["queue_samples"] >= FEWEST_QUEUE_SAMPLES and (node.tasks("worker") or node.tasks("ps"))
    }
    return {
        (sender.name, receiver.name): max(share - receiver.usage["unread"], 0)
        for sender in sampled.values()
        for address, share in sender.usage["unsent"].items()
        if (receiver := sampled.get(address))
        and crowded.get(sender.name, sender.name) != crowded.get(receiver.name, receiver.name)
    }


def slow_links(nodes: Sequence[SampledNode]) -> Iterator[Finding]:
    queued = backlogs(nodes)
    workers = [node for node in nodes if node.tasks("worker")]
    if not (servers := [node for node in nodes if node.tasks("ps")]):
        yield from _between_workers(workers, queued)
    alone = {machine[0].name for machine in machines(nodes) if len(machine) == 1}
    for node in servers:
        peers = [worker.name for worker in workers if worker is not node]
        shares = {peer: min(queued.get((node.name, peer), 0) + queued.get((peer, node.name), 0), 1) for peer in peers}
        yield from _to_server(node, shares)
        if node.name in alone:  # Traffic within one machine passes no network card.
            yield from _against_baseline(node, max(shares.values(), default=0))


def suspects(nodes: Sequence[SampledNode], queued: Backlogs) -> set[str]:
    """Return the nodes that are on all the slow links. A node's partners also wait to send to it, but only to it."""
    if not queued:
        return set()
    worst = max(queued.values())
    common = set.intersection(*(set(link) for link, share in queued.items() if share >= worst / 2))
    usual = max((share for link, share in queued.items() if not common <= set(link)), default=0)
    polls = median(node.usage["queue_samples"] for node in nodes)
    return common if worst - usual >= max(SLOWER_SHARE, 1.5 / math.sqrt(polls or 1)) else set()


def _between_workers(workers: Sequence[SampledNode], queued: Backlogs) -> Iterator[Finding]:
    if not queued:
        return
    (sender, receiver), worst = max(queued.items(), key=lambda item: item[1])
    common = suspects(workers, queued)
    evidence = f"data was queued in {worst:.0%} of the samples"
    if len(common) == 1:
        (name,) = common
        yield Finding("slow_link", name, f"The link of {name} is slower than other workers': {evidence}.")
    elif common and len(workers) > 2:
        message = f"The link from {sender} to {receiver} is slower than the others: {evidence}."
        yield Finding("slow_link", receiver, f"{message} `launcher check` tells which end is at fault.")
    elif worst >= AT_LIMIT_SHARE:
        speed = f"at up to {max(node.mbit for node in workers):,.0f} Mbit/s"
        yield Finding("slow_link", receiver, f"The links between the workers are at their limit: {evidence}, {speed}.")


def _to_server(node: SampledNode, shares: dict[str, float]) -> Iterator[Finding]:
    slow = {name: share for name, share in shares.items() if share >= AT_LIMIT_SHARE}
    if len(slow) > len(shares) / 2:
        queued = fmean(slow.values())
        evidence = f"data to or from it was queued in {queued:.0%} of the samples, at {node.mbit:,.0f} Mbit/s"
        remedy = "Raise --num_ps, or give it a faster link."
        for name in node.tasks("ps"):
            yield Finding("ps_network", name, f"{name} is at its network limit: {evidence}. {remedy}")
    else:
        for name, share in slow.items():
            evidence = f"data between it and {node.name} was queued in {share:.0%} of the samples"
            yield Finding("slow_link", name, f"The link of {name} is slower than other workers': {evidence}.")


def _against_baseline(node: SampledNode, backlog: float) -> Iterator[Finding]:
    """An instance can exceed its baseline, so moving that much is a limit only if data waits too."""
    if not (baseline := node.hardware.get("baseline_gbit")):
        return
    gbit, remedy = node.mbit / 1000, "Raise --num_ps, or choose a larger --ps_type."
    evidence = f"it moved {gbit:.2f} Gbit/s, and its type sustains {baseline:g}"
    for name in node.tasks("ps"):
        if gbit > BURSTING * baseline:
            outlook = "A longer job slows down once the allowance is spent."
            yield Finding("ps_burst", name, f"{name} is living on burst bandwidth: {evidence}. {outlook} {remedy}")
        elif gbit >= NEAR_LIMIT * baseline and backlog >= SLOWER_SHARE:
            yield Finding("ps_network", name, f"{name} is at its network limit: {evidence}. {remedy}")
