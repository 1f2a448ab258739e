"""Run the search on made-up catalogues, whose true rates follow another law than the model's."""

import argparse
import math
import random
from statistics import median
from typing import NamedTuple

from launcher.recommending.search import Goal, Search
from launcher.recommending.shapes import Shape, TrialRate

SIZES = (1, 2, 4, 8, 16)
MEASURING_SECONDS = 60
TRIAL_NOISE = 0.015


class Catalogue(NamedTuple):
    rates: dict[Shape, float]
    boot_seconds: float
    """From the request until a new node is set up."""
    start_seconds: float
    """From then until the first step."""
    goal: Goal

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)

        def between(low, high):
            return math.exp(chance.uniform(math.log(low), math.log(high)))

        rates, gradients, overlap = {}, between(0.02, 1.5), chance.uniform(0, 0.6)
        for number in range(chance.randint(3, 6)):
            price = between(0.5, 55)
            compute_rate = 1000 * price * chance.lognormvariate(0, 0.3)
            transfer, latency, jitter = gradients * between(0.33, 3), between(0.001, 0.02), between(0.005, 0.04)
            cliff = chance.choice(SIZES[2:]) if chance.random() < 0.2 else math.inf
            for size in SIZES:
                # In units of the compute: what backward does not hide, a tree's hops, and the slowest of the workers.
                sent = transfer * (size - 1) / size * (1.5 if size >= cliff else 1)
                step = 1 + max(sent - overlap, 0.1 * sent) + latency * math.log2(size)
                step += jitter * math.sqrt(2 * math.log(size))
                shape = Shape(f"type{number}", size, hourly_cost=price * size)
                rates[shape] = compute_rate * size / step * chance.lognormvariate(0, 0.01)
        catalogue = cls(rates, chance.uniform(90, 360), chance.uniform(20, 120), Goal())
        work = median(rate for shape, rate in rates.items() if shape.num_workers == 1) * between(20, 500) * 3600
        catalogue = catalogue._replace(goal=Goal(work))
        if chance.random() < 0.25:
            return catalogue
        # Any other deadline leaves no shape, or rules out none.
        fastest, cheapest = min(map(catalogue.hours, rates)), catalogue.hours(min(rates, key=catalogue.cost))
        return catalogue._replace(goal=Goal(work, between(fastest, max(cheapest, 1.5 * fastest))))

    def hours(self, shape):
        return (self.boot_seconds + self.start_seconds + self.goal.work / self.rates[shape]) / 3600

    def cost(self, shape):
        return self.hours(shape) * shape.hourly_cost

    def is_in_time(self, shape):
        return self.hours(shape) <= (self.goal.deadline_hours or math.inf)

    def price_of(self, trials):
        """Return what the trials cost in this order. Nodes of the same type are reused, as a sweep does."""
        total, previous = 0, None
        for shape in trials:
            grows = not (previous and previous.extends(shape))
            seconds = self.boot_seconds * grows + self.start_seconds + MEASURING_SECONDS
            total, previous = total + shape.hourly_cost * seconds / 3600, shape
        return total

    @property
    def sweep_price(self):
        return self.price_of(sorted(self.rates, key=lambda shape: (shape.worker_type, -shape.num_workers)))


class Attempt(NamedTuple):
    is_good: bool
    """Whether the choice truly meets the deadline, and costs at most 5% more than the best."""
    trials: int
    price: float
    sweep_price: float


def attempt(seed):
    catalogue, noise, outcomes = Catalogue.draw(seed), random.Random(f"trials {seed}"), {}
    shapes, startup = list(catalogue.rates), catalogue.boot_seconds + catalogue.start_seconds
    while trials := (search := Search(shapes, shapes, outcomes, catalogue.goal)).next_trials():
        rate = catalogue.rates[trials[0]] * noise.lognormvariate(0, TRIAL_NOISE)
        outcomes = {**outcomes, trials[0]: TrialRate(rate, 0, startup, startup + MEASURING_SECONDS)}
    least = min(map(catalogue.cost, filter(catalogue.is_in_time, shapes)))
    chosen = search.in_time[0].shape if search.in_time else None
    is_good = bool(chosen) and catalogue.is_in_time(chosen) and catalogue.cost(chosen) <= 1.05 * least
    return Attempt(is_good, len(outcomes), catalogue.price_of(outcomes), catalogue.sweep_price)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    given = parser.parse_args()
    attempts = [attempt(seed) for seed in range(given.first_seed, given.first_seed + given.count)]
    shares = [one.price / one.sweep_price for one in attempts]
    total = sum(one.price for one in attempts) / sum(one.sweep_price for one in attempts)
    print(f"Within 5% of the best cost, and in time: {sum(one.is_good for one in attempts)} of {len(attempts)}")
    print(f"Median number of trials: {median(one.trials for one in attempts):g}")
    print(f"Price against a full sweep: {total:.0%} in total, {median(shares):.0%} median, {max(shares):.0%} at most")
    print(f"At most a quarter of the price: {sum(share <= 0.25 for share in shares)} of {len(attempts)}")
