"""How long a job without --stall_timeout may go without a step."""

import pytest

from launcher.hangs.pace import Pace
from launcher.hangs.snapshot import Snapshot
from tests.hangs.samples import ALL_REDUCE, LOADING, TRAIN_STEP, own, rank, ranks, recorded


def minutes_to_stall(snapshot_at, *, steps=(0, 10, 20), last_line="step 3", prints=False):
    """Return how long after its last step the job is stopped. `snapshot_at` is given the seconds since then."""
    pace = Pace()
    for now in steps:
        pace.note_steps(1, now)
    for seconds in range(0, 3 * 3600, 10):
        now = steps[-1] + seconds
        if pace.is_look_due(now) and pace.note_look(snapshot_at(seconds), seconds * prints, last_line, now) == 0:
            return seconds / 60
    return None


def awaited(frames=LOADING, **details):
    """The other rank spins, as it does while it waits for a GPU."""
    return lambda seconds: Snapshot(
        ranks=ranks(
            rank(ALL_REDUCE, cpu_seconds=seconds),
            rank(frames, **{name: value(seconds) for name, value in details.items()}),
        )
    )


def in_tensorflow(cores, frames=TRAIN_STEP):
    """One rank is in a call that may wait or compute, and the other does nothing."""
    return lambda seconds: Snapshot(ranks=ranks(rank(frames, cpu_seconds=cores * seconds), rank(LOADING)))


def alone(frames=LOADING, **details):
    return lambda seconds: Snapshot(
        ranks=ranks(rank(frames)), **{name: value(seconds) for name, value in details.items()}
    )


@pytest.mark.parametrize(
    ("snapshot_at", "options", "minutes"),
    [
        (awaited(), {}, 5),
        (alone(), {}, 5),
        (awaited(cpu_seconds=lambda seconds: min(seconds, 3600)), {}, 64),
        (awaited(), {"steps": (0, 10, 610, 620)}, 50),
        (awaited([own("save_checkpoint", 3)]), {}, 31),
        (awaited(), {"last_line": "Evaluating"}, 31),
        (alone(), {"last_line": "step 500/500"}, 31),
        (awaited(), {"prints": True}, 31),
        (alone(TRAIN_STEP), {}, 31),
        (in_tensorflow(cores=0), {}, 5),
        (in_tensorflow(cores=1), {}, 31),
    ],
)
def test_a_job_in_which_nothing_works_has_stalled(snapshot_at, options, minutes):
    assert minutes_to_stall(snapshot_at, **options) == minutes


@pytest.mark.parametrize(
    ("snapshot_at", "options"),
    [
        (alone(), {"steps": (0,)}),
        (alone(), {"prints": True}),
        (in_tensorflow(cores=8), {}),
        (in_tensorflow(cores=1, frames=[*TRAIN_STEP, own("evaluate", 9)]), {}),
        (alone(saved_bytes=int), {}),
        (alone(cpu_seconds=float), {}),
        (alone(is_complete=lambda _: False), {}),
        (awaited(cpu_seconds=lambda seconds: seconds / 10), {}),
        (awaited(io_bytes=lambda seconds: seconds * 10**5), {}),
        (awaited(moves=lambda _: True), {}),
        (awaited(collectives=lambda seconds: recorded("all_gather", number=seconds)["collectives"]), {}),
        (lambda seconds: awaited([own("score", seconds)])(seconds), {}),
    ],
)
def test_any_sign_of_work_spares_it(snapshot_at, options):
    assert minutes_to_stall(snapshot_at, **options) is None
