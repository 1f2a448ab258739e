from datetime import datetime, timedelta, timezone

from launcher.jobs.cost import Charge, accrued, metered
from launcher.state.result import JobResult
from launcher.types import Node

START = datetime(2026, 1, 1, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)


def node(hourly_cost, launched):
    names = dict.fromkeys(["id", "provider", "run", "owner", "name", "type"], "any")
    return Node(**names, state="running", launched=launched, hourly_cost=hourly_cost)


def job(**fields):
    return JobResult(status="running", started=START.isoformat(), **fields)


def test_a_charge_is_never_negative_and_can_be_capped():
    charges = [Charge(2, counted=0), Charge(100, counted=9000)]
    assert (accrued(charges, 7200), accrued(charges, 7200, max_seconds=1800)) == (4, 1)


def test_a_node_costs_from_the_later_of_its_launch_and_the_jobs_start():
    nodes = [node(1, START - HOUR), node(10, START + HOUR)]
    result = metered(job(hourly_cost=11), START + 2 * HOUR, nodes)
    assert (result.seconds, result.cost) == (7200, 12)


def test_no_time_is_counted_twice():
    result = job(hourly_cost=3)
    for until in (START + HOUR, START, START + 2 * HOUR):
        result = metered(result, until)
    assert (result.seconds, result.cost) == (7200, 6)


def test_an_unknown_price_gives_no_cost():
    result = metered(job(), START + HOUR, [node(None, START)])
    assert (result.seconds, result.cost) == (3600, None)
