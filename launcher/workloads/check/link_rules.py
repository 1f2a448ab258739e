"""Judge the links, and tell a bad node from its partners: a good node is fast with at least one other."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from launcher.types import split_name
from launcher.workloads.check.outcome import Outcome, listed, rounded

SLOW_SHARE = 0.5
SLOW_PAIR_SHARE = 0.25
BASELINE_SHARE = 0.8
"""A node with this much of its type's baseline is healthy, even if its peers still have credit to burst."""
MOST_GBIT = 10
"""No more than this is expected of four TCP streams from Python, whatever the type."""
MOSTLY_IDLE = 0.5
LEAST_LOOKS = 2
CANNOT_TELL = "The check cannot tell which of the two is at fault."


class Transfer(NamedTuple):
    sender: str
    receiver: str
    gbit: float
    is_limited_by_link: bool
    """Both ends mostly slept. Otherwise the CPUs set the pace, and the link may be far faster."""

    def partner_of(self, node: str) -> str:
        return self.receiver if node == self.sender else self.sender


def judge_links(outcome: Outcome) -> None:
    names = [log.node for log in outcome.logs]
    transfers = [
        Transfer(names[link["sender"]], names[link["receiver"]], link["gbit"], link["busy"] < MOSTLY_IDLE)
        for log in outcome.logs
        for link in log.find("link")
    ]
    for name in names:
        outcome.figures[name] |= {"send_gbit": None, "receive_gbit": None}
    for transfer in sorted(transfers, key=lambda transfer: transfer.gbit):
        outcome.figures[transfer.sender]["send_gbit"] = rounded(transfer.gbit)
        outcome.figures[transfer.receiver]["receive_gbit"] = rounded(transfer.gbit)
    if len(names) == 1:
        outcome.skip("Links", "there is only one node")
        return
    _judge_reach(outcome)
    for name in names:
        if outcome.figures[name]["send_gbit"] is None and name not in outcome.states:
            outcome.skip("Links", "no partner was free in time", name)
    # Nodes at one address talk through loopback, and a link to a node that is known to be bad shows nothing.
    hosts = {log.node: log.last("node").get("host") for log in outcome.logs if log.node not in outcome.states}
    usable = [
        transfer
        for transfer in transfers
        if {transfer.sender, transfer.receiver} <= hosts.keys() and hosts[transfer.sender] != hosts[transfer.receiver]
    ]
    _SpeedRules(outcome, usable).judge()


def _judge_reach(outcome: Outcome) -> None:
    """Name the nodes that no peer reaches or that reach no peer, and then any other pair without a link."""
    names = [log.node for log in outcome.logs]
    errors: dict[tuple[str, str], str] = {}
    reached: set[tuple[str, str]] = set()
    for log in outcome.logs:
        record = log.last("reached")
        reached |= {(log.node, names[peer]) for peer in record.get("peers", ())}
        errors |= {(log.node, names[peer]): error for peer, error in record.get("errors", ())}
    errors = {pair: error for pair, error in errors.items() if not outcome.states.keys() & set(pair)}
    for end, text in ((1, "cannot be reached by"), (0, "cannot reach")):
        working = {pair[end] for pair in reached}
        proven = {pair[1 - end] for pair in reached}
        for node in dict.fromkeys(pair[end] for pair in errors if pair[end] not in working):
            failed = {pair[1 - end]: error for pair, error in errors.items() if pair[end] == node}
            if witnesses := [peer for peer in failed if peer in proven]:
                message = f"{node} {text} {listed(witnesses)} ({failed[witnesses[0]]}), whose other links work."
                outcome.blame(node, "dead_link", message)
                errors = {pair: error for pair, error in errors.items() if node not in pair}
    if errors and not reached and len(names) > 2:
        outcome.has_cluster_fault = True
    for node in dict.fromkeys(node for pair in errors for node in pair):
        (source, target), error = next(item for item in errors.items() if node in item[0])
        advice = "No node reaches any other, so look for a firewall." if outcome.has_cluster_fault else CANNOT_TELL
        outcome.blame(node, "dead_link", f"{source} cannot reach {target} ({error}). {advice}", is_certain=False)


class _SpeedRules:
    def __init__(self, outcome: Outcome, transfers: Sequence[Transfer]) -> None:
        self._outcome = outcome
        self._baselines = {log.node: log.last("node").get("baseline_gbit") for log in outcome.logs}
        self._by_way: dict[tuple[str, str], list[Transfer]] = defaultdict(list)
        self._by_pair: dict[tuple[str, str], list[Transfer]] = defaultdict(list)
        for transfer in transfers:
            self._by_way[transfer.sender, "sends"].append(transfer)
            self._by_way[transfer.receiver, "receives"].append(transfer)
            self._by_pair[transfer.sender, transfer.receiver].append(transfer)
        self._best = {key: max(transfer.gbit for transfer in own) for key, own in self._by_way.items()}

    def judge(self) -> None:
        slow = {key: why for key in self._by_way if (why := self._why_slow(*key))}
        for (node, way), why in slow.items():
            partners = [transfer.partner_of(node) for transfer in self._by_way[node, way]]
            opposite = "receives" if way == "sends" else "sends"
            is_slow = f"{node} {way} only {self._best[node, way]:.3g} Gbit/s, {why}."
            if proven := [peer for peer in partners if self._best[peer, opposite] * SLOW_SHARE > self._best[node, way]]:
                message = f"{is_slow} It was slow with {listed(proven)}, whose other links are faster."
                self._outcome.blame(node, "slow_link", message)
            else:
                doubt = "No partner did better, so the check cannot tell which node is at fault."
                message = f"{is_slow} It was measured with {listed(partners)}. {doubt}"
                self._outcome.blame(node, "slow_link", message, is_certain=False)
        for (sender, receiver), own in self._by_pair.items():
            if not self._outcome.states.keys() & {sender, receiver}:
                self._judge_pair(sender, receiver, own)

    def _why_slow(self, node: str, way: str) -> str | None:
        own, best = self._by_way[node, way], self._best[node, way]
        if sum(transfer.is_limited_by_link for transfer in own) < LEAST_LOOKS:
            return None
        expected = max(self._expected(transfer) or 0 for transfer in own)
        if expected and best >= BASELINE_SHARE * expected:
            return None
        role = split_name(node)[0]
        peers = [gbit for key, gbit in self._best.items() if key[1] == way and key[0] != node and role in key[0]]
        if peers and best < SLOW_SHARE * median_high(peers):
            return f"against {median_high(peers):.3g} for its peers"
        if best < SLOW_SHARE * expected:
            return f"and its type should sustain at least {expected:g}"
        return None

    def _judge_pair(self, sender: str, receiver: str, own: Sequence[Transfer]) -> None:
        best, expected = max(transfer.gbit for transfer in own), self._expected(own[0])
        usual = min(self._best[sender, "sends"], self._best[receiver, "receives"])
        is_slow = best < SLOW_PAIR_SHARE * usual and not (expected and best >= BASELINE_SHARE * expected)
        if is_slow and sum(transfer.is_limited_by_link for transfer in own) >= LEAST_LOOKS:
            message = (
                f"{sender} sends only {best:.3g} Gbit/s to {receiver}, although each reaches {usual:.3g} with others. "
                "The fault is on the path between them."
            )
            for node in (sender, receiver):
                self._outcome.blame(node, "slow_link", message, is_certain=False)

    def _expected(self, transfer: Transfer) -> float | None:
        """Return the Gbit/s that the types of both ends sustain, if that is known."""
        sender, receiver = self._baselines[transfer.sender], self._baselines[transfer.receiver]
        return min(sender, receiver, MOST_GBIT) if sender and receiver else None
