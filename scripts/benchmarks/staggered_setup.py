"""How soon the tasks start after the last node has booted, when each node has a setup to do."""

import argparse
import sys

from bench import control, require_rig, show, timed
from latency import BOOT_SECONDS, NODES, SAY_TIME, spawn_times, ssh_through_relay

SETUPS = {
    "sleeps for 5 s": "sleep 5",
    # The nodes share this computer's cores, as real ones share a registry, a mirror or an uplink.
    "computes for 2 s": "python3 -c 'import time\nwhile time.process_time() < 2: pass'",
}


def after_boot(checkout: str, run: str, setup: str) -> float:
    control("reset")
    program = f"import sys, runpy; sys.path[0] = {checkout!r}; runpy.run_module('launcher', run_name='__main__')"
    with ssh_through_relay() as relay:
        flags = [f"--run={run}", f"--num_workers={NODES}", f"--setup={setup}", f"--command={SAY_TIME}"]
        timed(sys.executable, "-c", program, *flags)
        relay.terminate()
        last_sshd = max(map(float, relay.communicate()[0].split()))
    return max(spawn_times(run)) - last_sshd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", default=["."], help="those of the launcher to compare")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    require_rig()
    for number, (name, setup) in enumerate(SETUPS.items()):
        seconds: dict[str, list[float]] = {checkout: [] for checkout in given.checkouts}
        for repeat in range(given.repeats):
            for index, checkout in enumerate(given.checkouts):
                seconds[checkout].append(after_boot(checkout, f"s{number}-{repeat}-{index}", setup))
        show(f"{NODES} nodes boot over {BOOT_SECONDS} s and each {name}: seconds to the last task", seconds)


if __name__ == "__main__":
    main()
