"""The rules of a check, on the records of imagined clusters."""

import json

import pytest

from launcher.payload.check.looks import NEIGHBOUR_ROUNDS, ROUNDS, partners
from launcher.payload.check.records import describe_error
from launcher.workloads.check.log import CheckLog
from launcher.workloads.check.workload import judge_logs

H100 = "NVIDIA H100 80GB HBM3"


def cluster(count, gbit=lambda sender, receiver: 10, busy=0.1, baseline=None, dead=lambda source, target: False):
    """Return the logs of nodes that have finished, and have measured their links as the payload pairs them."""
    logs = [CheckLog(f"worker/{index}", f"worker/{index}") for index in range(count)]
    for index, log in enumerate(logs):
        expected = {"gpus": 0, "efa_interfaces": 0, "baseline_gbit": baseline, "in_container": 0}
        add(log, "node", host=f"10.0.0.{index}", framework=None, **expected)
        neighbours = set(partners(index, count, NEIGHBOUR_ROUNDS))
        errors = [(peer, "timed out") for peer in neighbours if dead(index, peer)]
        add(log, "reached", peers=[peer for peer in neighbours if not dead(index, peer)], errors=errors)
        for peer in partners(index, count, ROUNDS):
            if index < peer and not dead(index, peer):
                for sender, receiver in ((index, peer), (peer, index)):
                    add(log, "link", sender=sender, receiver=receiver, gbit=gbit(sender, receiver), busy=busy)
        add(log, "done")
    return logs


def add(log, kind, **fields):
    log.feed(f"launcher-check: {json.dumps({'kind': kind, **fields})}")


def give_gpus(log, rates=(700, 700), wanted=2, name=H100, ecc=0, xid=None, age=60, use=0):
    rows = [f"{number}, GPU-{number}, {name}, {use} %, 81559 MiB" for number in range(len(rates))]
    table = "\n".join(["index, uuid, name, utilization.gpu [%], memory.total [MiB]", *rows])
    machine = {"machine": "m", "kernel": "k", "cpu": "Xeon", "cores": 8, "memory_mib": 1, "gpu_order": "PCI_BUS_ID"}
    add(log, "hardware", described=json.dumps({**machine, "gpus": table, "gpu_names": None, "visible_gpus": None}))
    counts = "\n".join(f"00000000:1{number}:00.0, GPU-{number}, {number and ecc}" for number in range(len(rates)))
    add(log, "gpus", listing=f"nvidia-smi\x000\x00{table}\x00\x00", ecc=counts, has_driver=True)
    line = f"[ {10**6 - age}.0] NVRM: Xid (PCI:0000:11:00): {xid}, pid=1\n" if xid else ""
    add(log, "kernel_log", text=f"{line}launcher-kernel-clock {10**6}\n")
    log.last("node").update(gpus=wanted, framework="torch")
    for device, rate in enumerate(rates):
        add(log, "matmul_begun", device=device, seconds_left=30)
        if rate:
            add(log, "matmul", device=device, tflops=rate)


def found(logs):
    return sorted({(finding.kind, finding.subject) for finding in judge_logs(logs).findings})


@pytest.mark.parametrize("count", [2, 3, 4, 5, 8, 33, 1000])
def test_rounds_are_pairs_and_their_number_is_fixed(count):
    met = [partners(index, count, ROUNDS) for index in range(count)]

    assert all(index in met[peer] for index, own in enumerate(met) for peer in own)
    assert all(min(3, count - 1) <= len(set(own)) and 2 <= len(own) <= ROUNDS for own in met)


@pytest.mark.parametrize(("count", "bad"), [(3, {0}), (4, {3}), (4, {1, 2}), (8, {0, 5}), (64, {7})])
@pytest.mark.parametrize("end", [0, 1])
def test_a_slow_node_is_told_from_its_partners(count, bad, end):
    outcome = judge_logs(cluster(count, lambda *ends: 0.1 if ends[end] in bad else 10))

    assert outcome.states == {f"worker/{index}": "bad" for index in bad}
    assert all(["sends only 0.1", "receives only 0.1"][end] in finding.message for finding in outcome.findings)


@pytest.mark.parametrize(
    "fault",
    [
        {"gbit": lambda sender, receiver: 0.1 if sender else 10},
        {"gbit": lambda sender, receiver: 0.1, "baseline": 5},
        {"dead": lambda source, target: True},
        {"dead": lambda source, target: target == 1},
    ],
)
def test_two_nodes_cannot_be_told_apart(fault):
    outcome = judge_logs(cluster(2, **fault))

    assert outcome.states == {"worker/0": "suspect", "worker/1": "suspect"}
    assert outcome.failure.task is None
    assert all("cannot tell" in finding.message for finding in outcome.findings)


def test_a_link_is_not_blamed_for_busy_cpus_or_for_spent_burst_credit():
    def gbit(*ends):
        return 1.2 if 2 in ends else 10

    assert found(cluster(4, gbit)) == [("slow_link", "worker/2")]
    assert found(cluster(4, gbit, baseline=1.25)) == []
    assert found(cluster(4, gbit, busy=1.1, baseline=100)) == []


@pytest.mark.parametrize(
    "dead", [lambda *ends: 2 in ends, lambda _, target: target == 2, lambda source, _: source == 2]
)
def test_a_node_without_a_link_is_named(dead):
    assert found(cluster(5, dead=dead)) == [("dead_link", "worker/2")]


def test_a_fault_between_two_good_nodes_names_both():
    both = {"worker/0": "suspect", "worker/2": "suspect"}
    slow = cluster(5, lambda *ends: 0.1 if ends == (0, 2) else 10)
    assert found(slow) == []
    add(slow[0], "link", sender=0, receiver=2, gbit=0.1, busy=0)

    assert judge_logs(slow).states == both
    assert judge_logs(cluster(5, dead=lambda *ends: set(ends) == {0, 2})).states == both


def test_a_firewall_between_all_is_no_single_nodes_fault():
    outcome = judge_logs(cluster(4, dead=lambda *ends: True))

    assert outcome.has_cluster_fault
    assert "firewall" in outcome.failure.message


def test_a_node_that_hangs_is_named_and_not_those_who_miss_it():
    logs = cluster(2, dead=lambda *ends: True)
    logs[1].records.clear()

    assert found(logs) == [("hung_node", "worker/1")]


@pytest.mark.parametrize(
    ("gauge", "looks", "kinds"),
    [
        ("core", [(0.1, 0.9), (0.2, 1.0)], ["starved_node"]),
        ("core", [(0.1, 0.9), (0.2, 0.3)], []),
        ("core", [(0.05, 0.06), (0.05, 0.5), (0.04, 0.4)], ["starved_node"]),
        ("core", [(0.1, 0.9), (0.1, 0.9), (0.6, 0.9)], []),
        ("core", [(0.5, 1.0)] * 3, []),
        ("write home", [(5, 120)] * 3, ["slow_disk"]),
        ("write home", [(5, 6)], []),
        ("read home", [(125, 1000)] * 3, []),
    ],
)
def test_a_node_is_slow_only_if_it_twice_fell_behind_a_partner_and_never_did_well(gauge, looks, kinds):
    logs = cluster(2)
    add(logs[1], "disk", disk="home", is_ebs=False, unwritten_mib=0)
    for own, theirs in looks:
        add(logs[1], "gauge", gauge=gauge, reading=own, partner=0, partner_reading=theirs)

    assert found(logs) == [(kind, "worker/1") for kind in kinds]


@pytest.mark.parametrize(
    ("is_ebs", "mib", "unwritten", "kinds"),
    [(True, 20, 0, ["slow_disk"]), (True, 20, 3000, []), (True, 90, 0, []), (False, 20, 0, [])],
)
def test_a_lone_ebs_volume_is_judged_by_gp3_unless_it_is_busy(is_ebs, mib, unwritten, kinds):
    (log,) = cluster(1)
    give_gpus(log)
    add(log, "disk", disk="home", is_ebs=is_ebs, unwritten_mib=unwritten)
    add(log, "gauge", gauge="write home", reading=mib)

    assert [kind for kind, _ in found([log])] == kinds


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, []),
        ({"rates": (700,)}, ["missing_gpu"]),
        ({"rates": (700,), "wanted": 1}, ["missing_gpu"]),
        ({"rates": (700, 450)}, ["slow_device"]),
        ({"rates": (700, 450), "use": 90}, []),
        ({"rates": (700, None)}, ["gpu_error"]),
        ({"rates": (25, 25), "name": "Tesla T4"}, []),
        ({"rates": (9, 9), "name": "Tesla T4"}, ["slow_device"]),
        ({"ecc": 2}, ["ecc_error"]),
        ({"xid": 79}, ["xid_error"]),
        ({"xid": 31}, []),
        ({"xid": 48, "age": 10**5}, []),
    ],
)
def test_gpus(fault, kinds):
    logs = cluster(3)
    for log, own in zip(logs, ({}, fault, {}), strict=True):
        give_gpus(log, **own)

    assert found(logs) == [(kind, "worker/1") for kind in kinds]


def test_a_framework_that_fails_everywhere_is_no_nodes_fault():
    logs = cluster(2)
    for log in logs:
        give_gpus(log, rates=(None,), wanted=1)
        add(log, "device_error", step="matmul", device=0, error="Torch not compiled with CUDA enabled")
    outcome = judge_logs(logs)

    assert not outcome.failure
    assert "The matrix product: PyTorch failed (Torch not compiled with CUDA enabled)." in outcome.skipped


@pytest.mark.parametrize(
    ("after", "seconds", "uses_efa", "findings", "fails"),
    [
        ([[10**9] * 4] * 2, 0.005, True, [], False),
        ([[10**9] * 4] * 2, 0.05, True, [("slow_all_reduce", "worker/0")], False),
        ([[0] * 4] * 2, 0.5, False, [("efa_not_used", "worker/0"), ("efa_not_used", "worker/1")], True),
        ([[10**9] * 4, [10**9] * 3], 0.005, True, [("missing_efa", "worker/1")], True),
        ([[None] * 4] * 2, 0.5, None, [], False),
    ],
)
def test_the_all_reduce_and_efa(after, seconds, uses_efa, findings, fails):
    logs = cluster(2)
    for log, counters in zip(logs, after, strict=True):
        give_gpus(log, rates=[700] * 8, wanted=8)
        log.last("node").update(efa_interfaces=4)
        add(log, "all_reduce", backend="nccl", ranks=16, bytes=10**9, seconds=seconds)
        add(log, "efa", before=[0] * len(counters), after=counters)
    outcome = judge_logs(logs)

    assert outcome.all_reduce["bus_gb_per_sec"] == pytest.approx(2 * 15 / 16 / seconds)
    assert (outcome.all_reduce["uses_efa"], found(logs), bool(outcome.failure)) == (uses_efa, findings, fails)


def unfinished_all_reduce(*seconds_left, is_connected=True):
    logs = cluster(len(seconds_left))
    for log, left in zip(logs, seconds_left, strict=True):
        give_gpus(log)
        add(log, "all_reduce_begun", seconds_left=left)
        if is_connected:
            add(log, "all_reduce_connected")
    return logs


@pytest.mark.parametrize(("seconds_left", "kinds"), [(30, ["all_reduce_failed"]), (5, [])])
def test_an_all_reduce_hangs_only_if_it_had_time(seconds_left, kinds):
    logs = unfinished_all_reduce(seconds_left, seconds_left)

    assert [kind for kind, _ in found(logs)] == kinds
    assert not judge_logs(logs).states


def test_a_slow_start_of_nccl_fails_no_check_and_is_told():
    outcome = judge_logs(unfinished_all_reduce(25, 25, is_connected=False))

    assert not outcome.failure
    assert any("NCCL had not connected its ranks after 25 s" in line for line in outcome.skipped)


@pytest.mark.parametrize(("seconds_left", "findings"), [(17, [("all_reduce_failed", "worker/1")]), (8.9, [])])
def test_an_error_of_the_all_reduce_counts_unless_a_peers_time_was_up(seconds_left, findings):
    logs = unfinished_all_reduce(10, 19, is_connected=False)
    error = describe_error(RuntimeError("NCCL error in: a.cpp\nncclSystemError: x.\nLast error:\nNo route to host\n"))
    add(logs[1], "device_error", step="all_reduce", device=0, error=error, seconds_left=seconds_left)

    assert found(logs) == findings
    assert all("a.cpp: No route to host" in finding.message for finding in judge_logs(logs).findings)


@pytest.mark.parametrize("count", [1, 2])
def test_a_rank_that_crashes_in_the_all_reduce_is_named(count):
    logs = unfinished_all_reduce(*[30] * count)
    add(logs[-1], "device_exit", device=1, exit_code=-11)
    (finding,) = judge_logs(logs).findings

    assert f"was ended by SIGSEGV, on worker/{count - 1}" in finding.message
    assert ("firewall" in finding.message) == (count > 1)
