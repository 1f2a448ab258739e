"""What scripts/fault-campaign runs. Each worker process has a simulated EC2 of its own."""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.campaign import worker
from tests.campaign.cases import Case, all_cases
from tests.campaign.figures import figures
from tests.campaign.scenarios import SCENARIOS


def main():
    parser = argparse.ArgumentParser(prog="scripts/fault-campaign", description="Runs launches under injected faults.")
    parser.add_argument("--cases", type=int, help="how many, drawn by the seed (default: all)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workers", type=int, default=6, help="how many cases run at once")
    parser.add_argument("--scenarios", metavar="NAME", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--replay", metavar="CASE", nargs="+", type=Case.parse, help="as a violation printed them")
    options, began = parser.parse_args(), time.monotonic()
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        if reason := pool.submit(worker.why_unavailable).result():
            print(f"Skipped: {reason}.")
            return 0
        cases = options.replay
        if not cases:
            rehearsals = {report["case"].scenario: report for report in run(pool, map(Case, options.scenarios))}
            if any("violation" in report for report in rehearsals.values()):
                return 1
            drawn = all_cases({name: rehearsals[name] for name in options.scenarios}, options.seed)
            cases = drawn[: options.cases]
            print(f"Running {len(cases):,} of {len(drawn):,} cases", flush=True)
        reports = run(pool, cases)
    print(f"\n{figures(reports)}\n\nIt took {(time.monotonic() - began) / 60:.0f} minutes.")
    return any("violation" in report for report in reports)


def run(pool, cases):
    """Return the cases' reports, and print each violation as it occurs."""
    reports, began = [], time.monotonic()
    for done in as_completed([pool.submit(worker.run, case) for case in cases]):
        reports.append(report := done.result())
        if "violation" in report:
            print(f"\nVIOLATION in '{json.dumps(report['case'])}': {report['violation']}", flush=True)
        if len(reports) % 20 == 0:
            print(f"{len(reports)} cases in {(time.monotonic() - began) / 60:.1f} minutes", flush=True)
    return reports


if __name__ == "__main__":
    sys.exit(main())
