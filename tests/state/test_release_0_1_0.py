"""What release 0.1.0 really stored still opens: a live job, a sweep and a baseline."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import launcher
from tests.helpers import REPOSITORY, finish, job_of, keeps, log_containing, output, start_cli

RELEASE = "e6293c7"
STORED = Path(__file__).with_name("release_0_1_0")


@pytest.fixture
def stored(home, monkeypatch):
    """Fill LAUNCHER_HOME with the stored files."""
    monkeypatch.setenv("LAUNCHER_OWNER", "me")
    shutil.copytree(STORED / "home", home)
    for path in home.rglob("*.json"):
        path.write_text(path.read_text().replace("@LAUNCHER_HOME@", str(home)))
    return home


def test_a_job_that_was_left_on_its_nodes_is_taken_over(stored):
    (run,) = launcher.status("live")
    assert (len(run.nodes), run.job.status, run.supervised) == (2, "running", False)

    result = launcher.attach("live").wait()

    assert (result.status, result.images_per_sec, output(result, 1)) == ("succeeded", 42, "rate 10\nrate 42\n")
    folder = stored / "runs/live" / result.job
    assert (folder / "downloads/worker/1/model.txt").read_text() == "weights\n"
    assert {path.name: path.read_text() for path in folder.glob("checkpoints/*")} == {
        "shard-0": "0\n",
        "shard-1": "1\n",
    }
    assert len(launcher.terminate(run="live")) == 2
    assert not list(stored.glob("local/*")) + list(stored.glob("runs/live/place-*"))


def test_a_sweep_runs_no_cell_again_and_loses_no_field(stored):
    results = launcher.sweep(STORED / "scaling.yaml")

    cells = [json.loads(path.read_text()) for path in (STORED / "home/sweeps").glob("*/cells/*.json")]
    assert len(results) == len(cells) == 2
    for result, cell in zip(results, sorted(cells, key=lambda cell: cell["job"]), strict=True):
        document = json.loads(json.dumps(result.to_dict()).replace(str(stored), "@LAUNCHER_HOME@"))
        assert keeps(cell, document)
        assert (result.throughput, result.unit) == (cell["images_per_sec"], "images/s")
        assert len(result.steps()) > 1


def test_a_baseline_is_compared_with_the_same_cells(stored, tmp_path):
    rows = json.loads((STORED / "baseline.json").read_text())
    assert [row["images_per_sec"] for row in launcher.report(STORED / "baseline.json").rows] == [
        row["images_per_sec"] for row in rows
    ]
    assert not launcher.report("sweep-scaling", baseline=STORED / "baseline.json").regressions

    faster = tmp_path / "faster.json"
    faster.write_text(json.dumps([{**row, "images_per_sec": 2 * row["images_per_sec"]} for row in rows]))
    assert len(launcher.report("sweep-scaling", baseline=faster).regressions) == 2


@pytest.mark.slow
def test_a_job_that_the_release_still_runs_is_taken_over(anywhere, home, tmp_path):
    archive = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history, with commit {RELEASE}")
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-xC", release], input=archive.stdout, check=True)
    command = "echo rate 10; until [ -e go ]; do sleep 0.1; done; echo weights >model; echo rate 42"
    flags = [f"--command={command}", r"--metric=rate (\d+)", "--num_workers=2", "--download=model"]
    old_launcher = start_cli("--run=live", *flags, cwd=release, env={**os.environ, "PYTHONPATH": str(release)})
    log_containing(home, "worker/1", "rate 10")
    job = job_of(log_containing(home, "worker/0", "rate 10"))
    old_launcher.kill()
    finish(old_launcher)

    attached = launcher.attach("live")
    launcher.Cluster(run="live").exec("touch go")
    result = attached.wait()

    assert (result.job, result.attempts, result.images_per_sec) == (job, 1, 42)
    assert [Path(path).read_text() for path in result.downloads] == ["weights\n"] * 2
    assert len(launcher.terminate(run="live")) == 2
    assert not launcher.status("live")
