"""What scripts/fault-campaign runs. Each worker process has a simulated EC2 of its own."""

import argparse
import json
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.campaign import worker
from tests.campaign.cases import SCENARIOS, Case, all_cases


def main():
    parser = argparse.ArgumentParser(prog="scripts/fault-campaign", description="Runs launches under injected faults.")
    parser.add_argument("--cases", type=int, help="how many, drawn by the seed; all unless given")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--replay", metavar="CASE", nargs="+", help="cases as a failure printed them")
    options, began, reports = parser.parse_args(), time.monotonic(), []
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        if reason := pool.submit(worker.why_unavailable).result():
            print(f"Skipped: {reason}.")
            return 0
        if options.replay:
            cases = [Case(*json.loads(each)) for each in options.replay]
        else:
            rehearsals = dict(zip(SCENARIOS, pool.map(worker.run, map(Case, SCENARIOS)), strict=True))
            if sum(map(show_violation, rehearsals.values())):
                return 1
            cases = all_cases(rehearsals, options.seed)[: options.cases]
        for done in as_completed([pool.submit(worker.run, case) for case in cases]):
            reports.append(done.result())
            show_violation(reports[-1])
            if len(reports) % 20 == 0:
                print(f"{len(reports)} of {len(cases)}", flush=True)
    summarise(reports)
    print(f"{sum(each['logs'] for each in reports)} logs compared; {(time.monotonic() - began) / 60:.0f} minutes")
    return any("violation" in each for each in reports)


def show_violation(report):
    if "violation" in report:
        print(f"\nVIOLATION in '{json.dumps(report['case'])}': {report['violation']}", flush=True)
    return "violation" in report


def summarise(reports):
    rows = {}
    for report in sorted(reports, key=lambda each: each["case"].fault):
        counts = {"cases": 1, "struck": report["struck"], "exit 0": report["struck"] and report.get("exit_code") == 0}
        rows.setdefault(report["case"].fault, Counter()).update(**counts, violations="violation" in report)
    rows["all"] = {column: sum(row[column] for row in rows.values()) for column in next(iter(rows.values()), [])}
    print(f"{'fault':12}", *(f"{column:>10}" for column in rows["all"]))
    for fault, row in rows.items():
        print(f"{fault:12}", *(f"{count:10d}" for count in row.values()))


if __name__ == "__main__":
    sys.exit(main())
