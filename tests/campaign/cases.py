"""What is run, and which fault strikes it where."""

import random
from collections import Counter
from itertools import product
from typing import NamedTuple

LAUNCH = ["--num_workers=2"]
SCENARIOS = {
    "first": [*LAUNCH, "--down", "--placement_group", "--host_keys=strict"],
    "spot": [*LAUNCH, "--spot", "--detach"],
    "grow": LAUNCH,
    "full_zone": LAUNCH,
    "attach": ["attach"],
    "terminate": ["terminate", "--yes"],
}
"""Each one's command. `Trial.set_the_scene` makes what it finds in the account."""

AT_CALLS = {
    "error": ["throttled", "server_error", "denied", "credentials_expire"],
    "lost_answer": ["after"],
    "ctrl_c": ["before", "after"],
    "kill_9": ["before", "after"],
}
AT_PHASES = {
    "error": ["credentials_expire"],
    "ctrl_c": [""],
    "kill_9": [""],
    "cut_link": ["reset", "silent"],
    "kill_task": [""],
    "end_node": ["reclaimed", "stopped_by_aws", "by_a_person", "reboot"],
}
PHASES = (
    "Checking that the run is free",
    "Requesting",
    "Waiting for instances",
    "Connecting",
    "Preparing nodes",
    "Looking for the job",
    "Attempt 1",
    "Starting tasks",
    "Running",
    "Stopping tasks",
    "To terminate",
    "Terminating instances",
)


class Case(NamedTuple):
    scenario: str
    fault: str = ""
    variant: str = ""
    at: str = ""
    """An action of the API, or the start of a line that the launcher prints."""
    skip: int = 0
    """How many calls of that action come first."""
    seed: int = 0


def all_cases(rehearsals, seed):
    """Shuffled. `rehearsals` has the calls and phases of each scenario without a fault."""

    def chance(*about):
        # Each case draws for itself, so that one more poll in a rehearsal changes no other case.
        return random.Random(repr((seed, *about)))

    cases = []
    for scenario, rehearsal in rehearsals.items():
        for action, count in Counter(rehearsal["calls"]).items():
            for skip, fault in product(range(count), AT_CALLS):
                variant = chance(scenario, fault, action, skip).choice(AT_CALLS[fault])
                cases.append(Case(scenario, fault, variant, action, skip))
        for phase in rehearsal["phases"]:
            cases += [Case(scenario, fault, variant, phase) for fault in AT_PHASES for variant in AT_PHASES[fault]]
    seeded = [case._replace(seed=chance(*case).randrange(10**6)) for case in cases]
    return sorted(seeded, key=lambda case: case.seed)
