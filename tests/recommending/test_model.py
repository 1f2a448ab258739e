"""The model of a family's scaling."""

import pytest

from launcher.recommending.model import Model
from launcher.recommending.ranges import measured_range
from launcher.recommending.shapes import Shape, TrialRate
from tests.evaluation import published
from tests.helpers import REPOSITORY

LAMBDA_TABLE = REPOSITORY.parent / "shared/data/public-logs/tf-train-throughput-fp16.csv"


def model_of(rates):
    return Model({Shape("a", size): TrialRate(rate) for size, rate in rates.items()})


def width(model, size):
    _, low, high = model.predict(Shape("a", size))
    return high / low


@pytest.mark.parametrize(("communication", "per_peer"), [(0, 0), (0.3, 0.01), (5, 0), (0, 0.2), (40, 2)])
def test_it_predicts_twice_the_largest_trial_of_a_cluster_that_follows_its_law(communication, per_peer):
    def rate(size):
        return 100 * size / (1 + communication * (size - 1) / size + per_peer * (size - 1))

    model = model_of({size: rate(size) for size in (1, 2, 4, 8)})
    value, low, high = model.predict(Shape("a", 16))
    assert model.fits
    assert value == pytest.approx(rate(16), rel=0.04)
    assert low < rate(16) < high


def test_its_curve_reads_as_compute_communication_and_a_cost_for_each_peer():
    model = model_of({size: 100 * size / (1 + 0.4 * (size - 1) / size + 0.03 * (size - 1)) for size in (1, 2, 8, 32)})
    assert model.curve == pytest.approx((0.01, 0.4, 0.03), rel=0.15)


def test_a_range_widens_with_the_distance_from_the_trials_and_narrows_with_more_of_them():
    few, many = model_of({1: 100, 4: 350}), model_of({1: 100, 4: 350, 16: 1250})
    own = measured_range(TrialRate(350))
    widths = [own.high / own.low, *(width(few, size) for size in (5, 8, 16, 32, 64))]
    assert widths == sorted(set(widths))
    assert width(many, 32) < width(few, 32) < width(model_of({1: 100}), 32)


@pytest.mark.parametrize("rates", [{1: 100, 2: 100, 4: 400}, {1: 100, 2: 300}, {1: 100, 2: 198, 4: 390, 8: 200}])
def test_rates_that_follow_no_curve_fit_no_model(rates):
    assert not model_of(rates).fits


def test_more_parameter_servers_are_predicted_to_relieve_busy_ones():
    def rate(workers, ps):
        return 100 * workers / (1 + 0.25 * workers / ps)

    model = Model({Shape("a", *size, "p"): TrialRate(rate(*size)) for size in [(1, 1), (4, 1), (4, 2)]})
    for size in (8, 1), (8, 4):
        assert model.predict(Shape("a", *size, "p")).value == pytest.approx(rate(*size), rel=0.06)


def test_held_out_shapes_of_the_k80_table():
    score = published.score(published.k80_series())
    assert (score.count, score.median_error <= 0.05, score.coverage >= 0.9) == (10, True, True)


@pytest.mark.slow
@pytest.mark.skipif(not LAMBDA_TABLE.exists(), reason="needs Lambda's published table")
def test_held_out_shapes_of_lambdas_results():
    score = published.score(published.lambda_series(LAMBDA_TABLE))
    assert (score.count > 80, score.median_error <= 0.05, score.coverage >= 0.85) == (True, True, True)
