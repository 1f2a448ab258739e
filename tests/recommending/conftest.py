import pytest

from launcher.jobs import trial

TRAIN = """
import itertools, os, pathlib, sys, time

workers, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
folder = pathlib.Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
folder.mkdir(exist_ok=True)
(folder / "weights").write_text("trial")
pathlib.Path("model.bin").write_text("trial")
for step in itertools.count(1):
    if rank == 0 or "--all" in sys.argv:
        print(f"step {step}: {100 * workers / (1 + 0.2 * (workers - 1) / workers):.2f} samples/sec", flush=True)
    time.sleep(0.05)
"""


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(trial, "SHORTEST_SECONDS", 0)


@pytest.fixture
def training(tmp_path, monkeypatch):
    """The settings of a training that never ends by itself. 1, 2 and 4 workers reach 100, 181.82 and 347.83."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path / "project")
    return {"upload": ".", "command": "python3 train.py", "metric": r"(\S+) samples/sec", "unit": "samples"}
