"""What scripts/diagnosis-trials runs. The trials run one at a time, and need a machine that is otherwise idle."""

import argparse
import io
import os
import sys
import tempfile
from contextlib import redirect_stderr
from itertools import product
from statistics import fmean

from tests.rigs.isolation import isolate, refuse_other_connections

ISOLATION = isolate()
refuse_other_connections()

import launcher  # noqa: E402
from tests.helpers import forget_settings  # noqa: E402
from tests.rigs.simulated_ec2 import SimulatedEc2  # noqa: E402
from tests.trials.trial import COMMANDS, HANGS, SLOWDOWNS, Trial  # noqa: E402

LARGEST_ERROR = 0.1


def main():
    parser = argparse.ArgumentParser(prog="scripts/diagnosis-trials", description="Plants faults in real training.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faulty", type=int, default=20, help="how many trials have a fault")
    parser.add_argument("--healthy", type=int, default=20, help="how many have none")
    parser.add_argument("--seconds", type=int, default=15, help="how long each one trains")
    options = parser.parse_args()
    if ISOLATION != "namespaces":
        sys.exit("Shaping a link needs root and iproute2.")
    kinds = [(framework, fault) for fault, framework in product([*SLOWDOWNS, *HANGS], COMMANDS)]
    faulty = [Trial.draw((options.seed, number), *kinds[number % len(kinds)]) for number in range(options.faulty)]
    healthy = [Trial(list(COMMANDS)[number % 2], 2 + number // 2 % 3) for number in range(options.healthy)]
    forget_settings(os.environ.pop)
    with SimulatedEc2() as rig:
        os.environ.update(rig.environment, LAUNCHER_HOME=tempfile.mkdtemp(prefix="diagnosis-trials-"))
        print(f"The records are in {os.environ['LAUNCHER_HOME']}.")
        with redirect_stderr(io.StringIO()):  # After each job, the launcher says that its nodes still run.
            return run(healthy, faulty, options.seconds)


def run(healthy, faulty, seconds):
    bases = {framework: Trial(framework, 1).run(seconds) for framework in COMMANDS}
    rates, false_alarms = {}, 0
    for trial in healthy:
        result = trial.run(seconds)
        rates.setdefault(trial, []).append(result.throughput)
        false_alarms += bool(result.findings or result.failure)
        show(trial, result, "WRONG" if result.findings or result.failure else "right")
    right, errors = 0, []
    for trial in faulty:
        result = trial.run(seconds)
        right += (is_right := trial.is_named_in(result))
        note = "right" if is_right else "WRONG"
        if trial.fault in SLOWDOWNS and result.throughput:
            twin = Trial(trial.framework, trial.workers)
            planted = 1 - result.throughput / fmean(rates.get(twin) or [twin.run(seconds).throughput])
            losses = launcher.report(bases[trial.framework], result).rows[1]["losses"]
            found = losses[SLOWDOWNS[trial.fault][1]]
            errors.append(abs(found - planted))
            note += f"; planted {planted:.0%}, found {found:.0%} with {losses['confidence']} confidence"
        show(trial, result, note)
    print(f"\nThe right cause and node: {right} of {len(faulty)}")
    print(f"Healthy trials with a finding: {false_alarms} of {len(healthy)}")
    if errors:
        print(f"Error of {len(errors)} splits, in points: mean {100 * fmean(errors):.1f}, most {100 * max(errors):.1f}")
    return right < 0.95 * len(faulty) or false_alarms > 0 or max(errors, default=0) > LARGEST_ERROR


def show(trial, result, note):
    said = [finding.message for finding in result.findings] + ([result.failure.message] if result.failure else [])
    print(f"{trial} ({result.job}): {note}", *said, sep="\n    ", flush=True)


if __name__ == "__main__":
    sys.exit(main())
