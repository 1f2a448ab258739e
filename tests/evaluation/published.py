"""Hold out shapes of TensorFlow's K80 table, and of any tf-train-throughput-*.csv of Lambda's that are named."""

import csv
import re
import sys
from collections import defaultdict
from pathlib import Path

from launcher.reporting.charts import K80, K80_GPUS
from tests.evaluation.held_out import Score, held_out

GPUS_PER_WORKER = 8


def k80_series():
    for rates in K80.values():
        by_gpus = zip(K80_GPUS, rates, strict=True)
        yield {gpus // GPUS_PER_WORKER: rate for gpus, rate in by_gpus if gpus >= GPUS_PER_WORKER}


def lambda_series(path):
    """Return the rates of each system and model by its number of GPUs, which stand for workers."""
    series = defaultdict(dict)
    for row in csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()):
        system, gpus = re.sub(r"\d+x ", "", row.pop("name_gpu")), int(row.pop("num_gpu"))
        for model, rate in row.items():
            if float(rate):  # The table has 0 for a run that failed.
                series[system, model][gpus] = float(rate)
    return list(series.values())


def score(series, fewest_trials=2):
    return Score.of([check for rates in series for check in held_out(rates, fewest_trials)])


def score_from_one_trial(series):
    return score([dict(sorted(rates.items())[:2]) for rates in series], fewest_trials=1)


if __name__ == "__main__":
    tables = {"K80": list(k80_series()), "Lambda": [rates for path in sys.argv[1:] for rates in lambda_series(path)]}
    for name, series in tables.items():
        if series:
            print(f"{name}: {score(series)}\n  From one trial only: {score_from_one_trial(series)}")
