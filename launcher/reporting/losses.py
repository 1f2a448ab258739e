"""Split a row's gap to ideal scaling into its causes. docs/efficiency.md has the method.

Take a row with 60% efficiency. The work that its base does in all of its time takes 60% of the row's time. So whatever
took a share x of the base's time should take 0.6 x of the row's, and all that it takes beyond that is lost to it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple, cast

from launcher.telemetry.links import SLOWER_SHARE
from launcher.telemetry.ranks import core_wait, stack_noise
from launcher.telemetry.time_use import TimeUse

LOSSES = "Lost efficiency"
CAUSES = {
    "communication": "communication",
    "slowest_node": "waiting for the slowest node",
    "input": "input",
    "contention": "contention for cores or memory",
    "unexplained": "unexplained",
}
"""By their names in JSON."""
SMALLEST_GAP = 0.05
POOR_EFFICIENCY = 0.7
NO_SAMPLES = "No samples show why, so launch both sizes with telemetry on, and let them train for half a minute."
Confidence = Literal["high", "medium", "low"]
Claims = list[tuple[str, float]]


class Losses(NamedTuple):
    shares: dict[str, float]
    """Of the ideal rate, by cause. They add up to the gap."""
    confidence: Confidence
    margin: float | None
    """By how much a share may be off because stacks are only sampled."""
    advice: str

    @property
    def gap(self) -> float:
        return sum(self.shares.values())

    @property
    def split(self) -> str:
        """The shares in words, the largest first."""
        largest_first = sorted(self.shares.items(), key=lambda item: -item[1])
        return ", ".join(f"{share:.0%} {CAUSES[cause]}" for cause, share in largest_first if share >= 0.005)

    @property
    def certainty(self) -> str:
        return f"{self.confidence} confidence" + (f", ±{100 * self.margin:.0f} points" if self.margin else "")

    def to_dict(self) -> dict[str, Any]:
        shares = {cause: round(share, 4) for cause, share in self.shares.items()}
        return {**shares, "confidence": self.confidence, "margin": self.margin, "advice": self.advice}


@dataclass
class Comparison:
    """How a row and its base used their time."""

    efficiency: float
    now: TimeUse
    before: TimeUse
    margin: float | None

    def growth(self, name: Literal["input", "own", "running", "queued", "lag", "input_lag"]) -> float:
        return self.now[name] - self.efficiency * self.before[name]

    def beyond_chance(self, share: float) -> float:
        return share if self.margin and share > self.margin else 0

    @property
    def threads(self) -> float:
        """How many of a rank's threads work at once."""
        return max(self.before["running"] + self.before["waiting"], 1)

    @property
    def added_core_wait(self) -> float:
        now, before = (
            core_wait(use["running"], use["waiting"], use["gpu_idle"], self.threads) for use in (self.now, self.before)
        )
        return max(now - self.efficiency * before, 0)

    @property
    def cause_of_slower_work(self) -> str:
        return "contention" if self.now["may_contend"] else "unexplained"

    @property
    def is_more_crowded(self) -> bool:
        now, before = self.now, self.before
        waits_longer = now["waiting"] * before["running"] > 1.2 * before["waiting"] * now["running"]
        return now["is_crowded"] and (waits_longer or not before["is_crowded"])


def split_gap(efficiency: float, row: Sequence[TimeUse], base: Sequence[TimeUse], *, is_synthetic: bool) -> Losses:
    """Return the losses of a row, given how its repeats and those of its base used their time."""
    shares = dict.fromkeys(CAUSES, 0.0)
    left = max(1 - efficiency, 0)
    if not (row and base):
        return Losses({**shares, "unexplained": left}, "low", None, NO_SAMPLES)
    now, before = _combined(row), _combined(base)
    has_stacks = bool(now["stacks"] and before["stacks"])
    margin = 2 * stack_noise(now["stacks"], before["stacks"] / efficiency**2) if has_stacks else None
    change = Comparison(efficiency, now, before, margin)
    for cause, claim in _claims(change, is_synthetic):
        granted = min(max(claim, 0), left)
        shares[cause] += granted
        left -= granted
    shares["unexplained"] += left
    return Losses(shares, _confidence(shares, change), margin and round(margin, 3), _advice(shares, now))


def _claims(change: Comparison, is_synthetic: bool) -> Claims:
    """Return how much of the gap each cause can account for, in the order of how directly that was seen."""
    seen = [
        ("input", change.beyond_chance(change.growth("input")) + change.growth("input_lag")),
        ("slowest_node", change.growth("lag")),
    ]
    if change.is_more_crowded:  # Whoever waits for a peer there waits for one that has no core.
        return [*seen, ("contention", 1)]
    if (now := change.now["compute"]) and (before := change.before["compute"]):
        slower = now - change.efficiency * before - sum(max(claim, 0) for _, claim in seen)
        return seen + _claims_by_timed_compute(change, slower)
    if change.now["queued"] >= SLOWER_SHARE:
        return seen + _claims_by_backlog(change)
    return seen + _claims_by_stacks(change, is_synthetic)


def _claims_by_timed_compute(change: Comparison, slower: float) -> Claims:
    """The workload has timed its steps without communication, so communication is all that is left."""
    cores = change.added_core_wait
    return [("contention", min(cores, slower)), (change.cause_of_slower_work, slower - cores), ("communication", 1)]


def _claims_by_backlog(change: Comparison) -> Claims:
    """Threads that wait for a core at once are each counted. That is only an upper limit, so the link comes first."""
    cores = change.added_core_wait
    waiting = 1 - change.efficiency - change.growth("own") - change.growth("input")
    return [
        ("communication", min(change.growth("queued"), waiting)),
        ("contention", cores),
        (change.cause_of_slower_work, change.beyond_chance(change.growth("own") - cores)),
        ("communication", 1),
    ]


def _claims_by_stacks(change: Comparison, is_synthetic: bool) -> Claims:
    now, cores = change.now, change.added_core_wait
    is_on_cpus = now["gpu_idle"] is None
    slower = change.beyond_chance(change.growth("own") - cores)
    if is_on_cpus:
        slower = max(slower, change.growth("running") / change.threads)
    claims = [("contention", cores), (change.cause_of_slower_work, slower)]
    # A delay of one rank also holds up its peers, who then look as if they were communicating.
    if now["slowest"]:
        delay = ("slowest_node" if now["lag"] else "input", change.margin or 0)
        return [*claims, delay, ("communication", now["peers"])]
    # Time in a call to TensorFlow may be input, and only a GPU's time outside PyTorch's collectives is hidden.
    is_hidden = is_synthetic or (now["peers"] and not is_on_cpus)
    return [*claims, ("unexplained", cores), ("communication", 1 if is_hidden else now["peers"])]


def _confidence(shares: dict[str, float], change: Comparison) -> Confidence:
    now, margin = change.now, change.margin
    if shares["unexplained"] > sum(shares.values()) / 2:
        return "low"
    if change.is_more_crowded or now["compute"]:  # These are measured, and not sampled.
        return "high"
    if not margin or margin > min(0.15, sum(shares.values())):
        return "low"
    is_inferred = max(shares, key=shares.__getitem__) == "communication" and now["queued"] < SLOWER_SHARE
    return "medium" if is_inferred or margin > 0.1 or shares["unexplained"] > 0.1 else "high"


def _advice(shares: dict[str, float], now: TimeUse) -> str:
    if sum(shares.values()) < SMALLEST_GAP:
        return "It scales about as well as it can."
    where = f" of {now['slowest']}" if now["input_lag"] else ""
    network = "Use a faster network, or exchange less often with a larger batch or gradient accumulation."
    if node := now["slow_link"]:
        remedy = "raise --num_ps" if node.startswith("ps/") else "test it with `launcher check`"
        network = f"The link of {node} holds up the others, so {remedy}."
    return {
        "communication": network,
        "slowest_node": f"The others wait for {now['slowest']}, so test it with `launcher check` or give it less work.",
        "input": f"Speed up the input{where} with more loader workers, prefetching or a faster disk.",
        "contention": "Give each worker cores and memory of its own, or run fewer on one machine.",
        "unexplained": "The samples show no cause, so check that each device gets the same work at both sizes.",
    }[max(shares, key=shares.__getitem__)]


def _combined(uses: Sequence[TimeUse]) -> TimeUse:
    """Return the mean of the repeats. For what is no share, most of them decide."""
    combined: dict[str, Any] = {}
    for name in TimeUse.__annotations__:
        values: list[Any] = [dict(use)[name] for use in uses]
        is_share = all(type(value) in (int, float) for value in values)
        combined[name] = fmean(values) if is_share else Counter(values).most_common(1)[0][0]
    combined["stacks"] = total = sum(use["stacks"] for use in uses)
    for sampled in ("input", "own", "peers"):
        combined[sampled] = sum(use[sampled] * use["stacks"] for use in uses) / (total or 1)
    combined["slowest"] = max(uses, key=lambda use: use["lag"] + use["input_lag"])["slowest"]
    return cast(TimeUse, combined)
