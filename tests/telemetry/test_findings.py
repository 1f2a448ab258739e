"""The faults that need a GPU or EC2, on samples in the sampler's format."""

import json
import re

import pytest

from launcher.state.result import JobResult, TaskResult
from launcher.telemetry.findings import bad_loss, bottlenecks, hot_or_throttled
from launcher.telemetry.gpu_tools import parse_gpus
from launcher.telemetry.nodes import workers_by_machine
from launcher.telemetry.samples import read_samples
from launcher.telemetry.usage import gpu_usage, node_usage
from tests.telemetry.nodes import node, workers


def found(*nodes, rates=()):
    heat = [finding for node in nodes for finding in hot_or_throttled(node.name, node.usage["gpus"], 85)]
    tasks = [TaskResult(name=node.name, node=node.name, exit_code=0, log="", log_complete=True) for node in nodes]
    result = JobResult(status="succeeded", tasks=tasks, hardware={node.name: node.hardware for node in nodes})
    slow = bottlenecks(nodes, dict(rates), workers_by_machine(result))
    return {(finding.kind, finding.subject): finding.message for finding in (*heat, *slow)}


def test_a_healthy_cluster_at_its_power_cap_gets_no_finding():
    busy = workers(*({"gpu": {"busy": f"{busy} %"}} for busy in (97, 88, 93)))
    ps = node("ps/0", sent_mbit=400, hardware={"baseline_gbit": 0.75})
    assert found(*busy, ps, rates={"worker/0": 100, "worker/1": 90}) == {}


@pytest.mark.parametrize(
    ("gpu", "kind", "evidence"),
    [
        ({"heat": 88}, "hot_gpu", "88 °C"),
        ({"why": "0x0000000000000020"}, "throttled_gpu", "heat in 100% of 39 samples, at 1200 of 1590 MHz"),
        ({"why": "0x0000000000000080", "field": "clocks_throttle_reasons"}, "throttled_gpu", "power brake"),
        ({"clock": 500}, "throttled_gpu", "power cap"),
        ({"busy": "35 %"}, "starved_gpus", "busy 35%"),
    ],
)
def test_a_problem_with_a_gpu_is_named_with_its_evidence(gpu, kind, evidence):
    ((key, message),) = found(node("worker/0", gpu=gpu)).items()
    assert (key, evidence in message) == ((kind, "worker/0"), True)


@pytest.mark.parametrize(("clock", "causes"), [(1900, []), (500, ["a limit on its power, current or heat"])])
def test_amd_smi_does_not_say_which_limit_throttles(clock, causes):
    card = {"gpu": 0, "power": {"throttle_status": "THROTTLED"}, "clock": {"gfx_0": {"clk": clock, "max_clk": 2100}}}
    findings = hot_or_throttled("worker/0", gpu_usage(parse_gpus(json.dumps([card]))), 85)
    assert [re.search("throttled by (.*) in 100%", finding.message)[1] for finding in findings] == causes


@pytest.mark.parametrize("blank", ["[N/A]", "N/A", "[Not Supported]", "[Insufficient Permissions]", ""])
def test_a_reading_that_is_missing_is_no_zero(blank):
    assert found(node("worker/0", gpu={"busy": blank, "heat": blank, "why": blank})) == {}


def test_a_few_samples_prove_nothing():
    assert found(node("worker/0", count=3, gpu={"busy": "5 %"}), node("ps/0", count=3, task={"running": 4})) == {}


def test_a_few_samples_with_many_polls_blame_no_link():
    assert found(*workers({"count": 3, "unsent": {"worker/1": 0.9}}, {"count": 3})) == {}


def test_starved_gpus_name_a_busy_cpu():
    assert (
        "CPU was 99% busy" in found(node("worker/0", gpu={"busy": "40 %"}, cpu_percent=99))["starved_gpus", "worker/0"]
    )


def test_the_gpu_that_the_others_wait_for_is_the_straggler():
    findings = found(node("ps/0"), *workers(*({"gpu": {"busy": f"{busy} %"}} for busy in (52, 99, 50))))
    assert list(findings) == [("straggler", "worker/1"), ("starved_gpus", "worker/2")]
    assert "99% of the time, the other workers' 51%" in findings["straggler", "worker/1"]


@pytest.mark.parametrize("odd", [{"task": {"stopped": True}}, {"task": {"waiting": 2}}, {"hardware": {"cores": 1}}])
def test_a_worker_without_enough_cpu_is_the_straggler(odd):
    assert list(found(node("worker/0"), node("worker/1", **odd))) == [("straggler", "worker/1")]


def test_an_asynchronous_straggler_shows_in_its_rate():
    assert list(found(rates={"worker/0": 100, "worker/1": 98, "worker/2": 40})) == [("straggler", "worker/2")]


@pytest.mark.parametrize(
    ("ps", "kind", "evidence"),
    [
        ({"sent_mbit": 730, "unsent": {"worker/0": 0.3}}, "ps_network", "0.73 Gbit/s, and its type sustains 0.75"),
        ({"received_mbit": 4000}, "ps_burst", "4.00 Gbit/s"),
        ({"task": {"running": 3.8}}, "ps_cpu", "3.8 of 4 cores"),
        ({"cpu_percent": 98}, "ps_cpu", "98% busy"),
        ({"unsent": {"worker/0": 1}}, "ps_network", "queued in 100%"),
    ],
)
def test_a_ps_at_a_limit_is_named(ps, kind, evidence):
    ((key, message),) = found(node("worker/0"), node("ps/0", hardware={"baseline_gbit": 0.75}, **ps)).items()
    assert (key, evidence in message) == ((kind, "ps/0"), True)


def test_queued_data_blames_the_one_slow_link_and_not_a_receiver_that_is_busy():
    slow = node("worker/1", unsent={"ps/0": 1})
    assert list(found(node("worker/0"), slow, node("ps/0"))) == [("slow_link", "worker/1")]
    assert found(node("worker/0"), slow, node("ps/0", unread=1)) == {}


def test_a_ps_that_merely_moves_its_baseline_is_not_at_a_limit():
    assert found(node("worker/0"), node("ps/0", sent_mbit=740, hardware={"baseline_gbit": 0.75})) == {}


@pytest.mark.parametrize("mbit", [740, 2000])
def test_twelve_nodes_on_two_cores_are_crowded_and_no_link_is_blamed(mbit):
    """The figures are those of real tf_cnn_benchmarks with 8 workers and 4 ps on the simulated EC2."""
    shared = {"hardware": {"cores": 2, "machine": "one", "baseline_gbit": 0.75}, "cpu_percent": 99.9}
    crowd = workers(*[{"task": {"running": 0.18, "waiting": 2.8}, "unsent": {"ps/1": 0.7}, **shared}] * 8)
    crowd += [node(f"ps/{n}", task={"running": 0.1, "waiting": 4.4}, sent_mbit=mbit, **shared) for n in range(4)]
    ((key, message),) = found(*crowd).items()
    assert (key, "8 workers share 2 cores" in message) == (("shared_cores", "worker/0"), True)


def test_workers_with_few_samples_count_among_those_that_share_the_cores():
    busy = {"task": {"running": 0.5, "waiting": 1}, "hardware": {"cores": 2, "machine": "one"}, "cpu_percent": 100}
    assert (
        "4 workers share 2 cores" in found(*workers(busy, busy, busy, {**busy, "count": 2}))["shared_cores", "worker/0"]
    )


def test_links_between_machines_count_although_each_machine_is_crowded():
    busy = {"task": {"running": 1, "waiting": 1}, "cpu_percent": 100}
    pairs = [{**busy, "hardware": {"cores": 2, "machine": f"m{n // 2}"}} for n in range(4)]
    pairs[1]["unsent"] = {"worker/2": 0.9}
    assert ("slow_link", "worker/2") in found(*workers(*pairs))


def test_one_starved_worker_does_not_make_a_machine_crowded():
    shared = {"hardware": {"cores": 2, "machine": "one"}, "cpu_percent": 100}
    idle, starved = ({"task": {"running": 0.1, "waiting": waiting}, **shared} for waiting in (0.1, 2.3))
    assert list(found(*workers(idle, starved))) == [("straggler", "worker/1")]


@pytest.mark.parametrize(
    ("shares", "subject", "words"),
    [
        ([0.02, 0.4, 0.35, 0], "worker/2", "The link of worker/2"),
        ([0.17, 0.46, 0.5, 0], "worker/2", "The link of worker/2"),
        ([0.4, 0, 0, 0], "worker/1", "from worker/0 to worker/1"),
        ([0.7, 0.8, 0.7, 0.7], "worker/2", "The links between the workers"),
        ([0.9, 0.8], "worker/1", "The links between the workers"),
        ([0.3, 0.3, 0.3, 0.3], None, ""),
        ([0.21, 0.11, 0.1], None, ""),
    ],
)
def test_a_slow_link_in_a_ring_is_told_from_its_partners(shares, subject, words):
    ring = workers(*({"unsent": {f"worker/{(n + 1) % len(shares)}": share}} for n, share in enumerate(shares)))
    assert [(key, words in message) for key, message in found(*ring).items()] == [
        (("slow_link", subject), True)
    ] * bool(subject)


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        (["ooopp", "iiooo", "ooopp"], [("slow_input", "worker/1")]),
        (["ooppp", "ooppp", "ooooo"], [("straggler", "worker/2")]),
        (["iiooo", "iiooo"], [("slow_input", "worker/0")]),
        (["iiooo", "iiiii", "iiooo"], [("slow_input", "worker/1"), ("slow_input", "worker/0")]),
        (["ooopp", "ooopp", "ooopp"], []),
    ],
)
def test_stacks_name_slow_input_and_the_rank_with_more_work(phases, expected):
    assert list(found(*workers(*({"phases": letters} for letters in phases)))) == expected


@pytest.mark.parametrize("slow", [1, 2])
@pytest.mark.parametrize("tenths", range(3, 11))
def test_a_worker_is_no_straggler_for_having_the_time_that_others_lose_to_input(slow, tenths):
    waiting = {"phases": ("i" * tenths).ljust(10, "o")}
    kinds, subjects = zip(*found(*workers({"phases": "o"}, *[waiting] * slow)), strict=True)

    assert set(kinds) == {"slow_input"} and "worker/0" not in subjects


def test_a_difference_that_few_stack_samples_can_show_by_chance_is_no_finding():
    assert found(*workers({"phases": "ooopp", "count": 8}, {"phases": "oooop", "count": 8})) == {}


def test_under_nccl_the_idle_gpu_is_the_late_one():
    waits, loads = {"gpu": {"busy": "99 %"}, "phases": "ooooo"}, {"gpu": {"busy": "55 %"}, "phases": "iiioo"}
    assert list(found(*workers(waits, loads))) == [("slow_input", "worker/1"), ("starved_gpus", "worker/1")]


def test_input_that_a_busy_gpu_does_not_wait_for_is_not_slow():
    assert found(node("worker/0", gpu={"busy": "98 %"}, phases="iiiio")) == {}


@pytest.mark.parametrize(
    ("losses", "kinds"),
    [([7.9, 1e15], ["diverged_loss"]), ([1e15, 7.9], []), ([1e15, float("nan"), 1e15], ["nan_loss"]), ([], [])],
)
def test_a_loss_that_ends_far_too_large_is_named(losses, kinds):
    assert [finding.kind for finding in bad_loss("worker/0", enumerate(losses))] == kinds


def test_the_queues_in_samples_of_release_0_1_0_still_count(tmp_path):
    lines = [{"time": 1, "unsent": {"10.0.0.1": size}, "unread": size} for size in (10**6, 100, 0, 10**5)]
    (tmp_path / "samples").write_text("\n".join(map(json.dumps, lines)))
    usage = node_usage(list(read_samples(tmp_path / "samples")), (0, 0), [])
    assert (usage["queue_samples"], usage["unsent"], usage["unread"]) == (4, {"10.0.0.1": 0.5}, 0.5)


@pytest.mark.parametrize(
    "bad",
    [
        "Traceback (most recent call last):",
        "[1]",
        '{"cpu_percent": 99}',
        '{"time": 2, "cpu_percent": "high"}',
        '{"time": 2, "cpu_percent": NaN}',
        '{"time": 2, "gpus": [1]}',
        '{"time": 2, "tasks": {"worker/0": {"running": 1}}}',
        '{"time": 2, "unsent": {"10.0.0.1": null}}',
        '{"time": 2, "logs": {"worker/0": [5]}}',
    ],
)
def test_a_bad_sample_costs_only_itself(tmp_path, bad):
    lines = ['{"time": 1, "cpu_percent": 10}', bad, '{"time": 3, "cpu_percent": 30, "added_later": 1}']
    (tmp_path / "samples").write_text("\n".join(lines))
    usage = node_usage(list(read_samples(tmp_path / "samples")), (0, 0), [])
    assert (usage["samples"], usage["cpu_percent"]) == (2, 20)


def test_the_samples_of_a_newer_launcher_are_not_read(tmp_path):
    (tmp_path / "samples").write_text('{"format": 2, "time": 1}\n{"time": 2, "cpu_percent": 10}\n')
    assert list(read_samples(tmp_path / "samples")) == []
