"""Which trials the search asks for, and what it makes of them."""

import math

import pytest

from launcher.recommending.search import Goal, Search
from launcher.recommending.shapes import Setback, Shape, TrialRate
from launcher.recommending.spot import at_price
from tests.evaluation.catalogues import attempt

PRICES = {"cheap": 1, "dear": 10}
HOUR_OF_WORK = 100 * 3600
OUT_OF_MEMORY = Setback("It ran out of memory.", "memory")


def scales(shape):
    size = shape.num_workers
    return (100 if shape.worker_type == "cheap" else 300) * size / (1 + 0.2 * (size - 1) / size + 0.005 * (size - 1))


def search(outcome=scales, hours=100, deadline=None, prices=PRICES, most=math.inf, budget=math.inf):
    """Run a search to its end. Return it, and its trials in order."""
    sizes = (1, 2, 4, 8, 16)
    shapes = [Shape(name, size, hourly_cost=price and price * size) for name, price in prices.items() for size in sizes]
    triable, outcomes = [shape for shape in shapes if shape.num_workers <= most], {}
    while True:
        state = Search(shapes, triable, dict(outcomes), Goal(hours * HOUR_OF_WORK, deadline))
        if not (trials := state.next_trials(budget)):
            return state, [(shape.worker_type, shape.num_workers) for shape in outcomes]
        found = outcome(trials[0])
        outcomes[trials[0]] = found if isinstance(found, Setback) else TrialRate(found, 0, 180, 360)
        budget -= (trials[0].hourly_cost or 0) / 10


def best(state):
    return state.in_time[0].shape.worker_type, state.in_time[0].shape.num_workers, state.in_time[0].measured


def test_a_type_that_cannot_win_gets_one_trial_and_the_winner_is_confirmed():
    state, trials = search(deadline=20)
    assert (best(state), trials) == (("cheap", 8, True), [("cheap", 1), ("dear", 1), ("cheap", 2), ("cheap", 8)])
    assert len(state.estimates) == 10


def test_hours_and_cost_include_the_start_up():
    state, _ = search()
    first = state.in_time[0]
    assert (best(state), first.hours.value, first.cost.value) == (("cheap", 1, True), 100.05, 100.05)
    assert first.hours.low < 100.05 < first.hours.high


def test_the_dearer_type_wins_when_only_it_meets_the_deadline():
    state, trials = search(deadline=3)
    assert (best(state), [trial for trial in trials if trial[0] == "cheap"]) == (("dear", 16, True), [("cheap", 1)])


def test_no_large_trial_is_paid_for_when_no_shape_can_meet_the_deadline():
    state, trials = search(deadline=0.5)
    assert (state.in_time, trials) == ([], [("cheap", 1), ("dear", 1)])


def test_a_winner_above_the_largest_trial_is_predicted_from_the_largest():
    state, trials = search(deadline=10, most=4)
    assert (best(state), max(size for _, size in trials)) == (("cheap", 16, False), 4)


def test_no_trial_starts_that_the_money_left_does_not_cover():
    state, trials = search(deadline=10, budget=2)
    assert sum(PRICES[name] * size / 10 for name, size in trials) <= 2
    assert (best(state), bool(state.next_trials())) == (("cheap", 16, False), True)


def test_without_prices_the_fastest_wins():
    state, _ = search(prices={"cheap": None})
    assert (best(state), state.in_time[0].cost) == (("cheap", 16, True), None)


def test_a_type_that_runs_out_of_memory_twice_is_dropped():
    state, trials = search(lambda shape: OUT_OF_MEMORY if shape.worker_type == "cheap" else scales(shape))
    assert (best(state), [size for name, size in trials if name == "cheap"]) == (("dear", 1, True), [1, 4])
    assert all("out of memory" in state.why_ruled_out(Shape("cheap", size)) for size in (1, 2, 4, 8, 16))


def test_a_sharded_model_is_found_to_fit_on_more_workers():
    state, _ = search(lambda shape: OUT_OF_MEMORY if shape.num_workers < 4 else scales(shape))
    assert best(state) == ("cheap", 4, True)


def test_a_size_without_capacity_rules_out_the_larger_ones_of_its_type():
    def outcome(shape):
        return Setback("No capacity.") if shape.worker_type == "cheap" and shape.num_workers > 4 else scales(shape)

    state, trials = search(outcome, deadline=20)
    assert (best(state), ("cheap", 16) in trials) == (("dear", 2, True), False)
    assert state.why_ruled_out(Shape("cheap", 16)) == "On 8 x cheap: No capacity."


def test_one_lost_node_does_not_rule_out_its_type_but_two_do():
    def loses(*sizes):
        lost = Setback("Lost.", "accident")
        return lambda shape: lost if shape.worker_type == "cheap" and shape.num_workers in sizes else scales(shape)

    assert best(search(loses(1))[0]) == ("cheap", 2, True)
    assert [size for name, size in search(loses(1, 2))[1] if name == "cheap"] == [1, 2]


def test_a_failure_with_few_parameter_servers_does_not_rule_out_more_of_them():
    shapes = [Shape("a", 4, count, "p") for count in (1, 2)]
    assert Search(shapes, shapes, {shapes[0]: Setback("Died.")}, Goal()).next_trials() == [shapes[1]]


def test_a_measured_winner_gets_no_large_trial_for_the_sake_of_its_model():
    shapes = [Shape("a", size, hourly_cost=size) for size in (1, 16, 32)]
    assert Search(shapes, shapes, {shapes[0]: TrialRate(100)}, Goal(1e9)).next_trials() == []


def test_without_a_model_a_shape_is_tried_only_if_perfect_scaling_would_make_it_win():
    shapes = [Shape("a", size, hourly_cost=size) for size in (1, 2, 4, 8)]
    outcomes = dict(zip(shapes, map(TrialRate, [100, 60, 380]), strict=False))
    assert Search(shapes, shapes, outcomes, Goal(100 * HOUR_OF_WORK)).next_trials() == []
    assert Search(shapes, shapes, outcomes, Goal(100 * HOUR_OF_WORK, 15)).next_trials() == [shapes[3]]


def test_without_a_model_nothing_is_predicted():
    shapes = [Shape("a", size) for size in (1, 2, 4, 8)]
    state = Search(shapes, shapes[:3], dict(zip(shapes, map(TrialRate, [100, 60, 380]), strict=False)), Goal(1e9))
    assert [(estimate.shape.num_workers, estimate.measured) for estimate in state.estimates] == [
        (4, True),
        (1, True),
        (2, True),
    ]


def test_spot_interruptions_lose_half_a_checkpoint_interval_and_a_start_up_each():
    estimate = search()[0].in_time[0]
    spot = at_price(estimate, 0.4)
    assert (spot.saving, spot.interruptions) == pytest.approx((0.6 * 100.05, 100 / 48), rel=0.01)
    assert (spot.lost_hours, spot.lost_cost) == pytest.approx((100 / 48 * 0.3, 100 / 48 * 0.3 * 0.4), rel=0.01)


@pytest.mark.slow
def test_it_finds_the_cheapest_shape_of_made_up_catalogues_for_a_quarter_of_a_sweeps_price():
    attempts = [attempt(seed) for seed in range(100)]
    assert sum(one.is_good for one in attempts) >= 95
    assert sum(one.price for one in attempts) <= sum(one.sweep_price for one in attempts) / 4
