"""A flood of output is skimmed, and what matters in it is still read."""

import pytest

import launcher
from launcher.workloads.command.log import CommandLog

NOISE = b"".join(b"INFO read the shard train-%05d.tar\n" % number for number in range(30000))
STEP = b" iteration %d/ 100 | consumed samples: %d | elapsed time per iteration (ms): 500.0 | global batch size: 8 |\n"


@pytest.mark.parametrize("paint", [lambda line: line, lambda line: line.replace(b"time", b"\x1b[1mtime\x1b[0m")])
def test_a_trainers_steps_are_found_in_a_flood_also_in_colour(paint):
    data = b"".join(paint(STEP % (step, 8 * step)) + NOISE for step in range(1, 5))
    skimming, reading = CommandLog("worker/0"), CommandLog("worker/0")
    assert skimming.skim(data, 0) > len(data) - len(NOISE)
    reading.read_steps(data.decode().splitlines())
    assert skimming.rate() == reading.rate()
    assert skimming.rate().value == 16


def test_the_first_rank_to_fail_is_named_after_megabytes_of_output(local, tmp_path):
    failure = b"[rank1]: Traceback (most recent call last):\n[rank1]:   File \"a.py\"\n[rank1]: KeyError: 'label'\n"
    (tmp_path / "log").write_bytes(NOISE * 8 + failure + NOISE[: NOISE.index(b"INFO", 3000)])
    with pytest.raises(launcher.JobFailed, match="KeyError: 'label'") as raised:
        launcher.launch(command=f"cat '{tmp_path}/log'; exit 1")
    assert "Rank 1" in raised.value.result.failure.message
