"""Time `launcher history` on 5,000 and on 50,000 jobs, which are copies of the record of one real job."""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

LAUNCHER = [sys.executable, "-m", "launcher"]
JOBS_IN_A_RUN = 50


def store_jobs(home: Path, template: dict[str, object], count: int) -> None:
    """Give each job a node and a ledger of its own, as `--down` does."""
    for number in range(count):
        run, started = f"run-{number // JOBS_IN_A_RUN}", datetime.now(timezone.utc) - timedelta(minutes=number + 1)
        job, began = f"{started:%Y%m%d-%H%M%S}-0000", started.timestamp()
        node = {"id": f"i-{number}", "name": "worker/0", "type": "g4dn.xlarge"}
        own = {"run": run, "job": job, "started": started.isoformat(), "nodes": [node], "cost": 0.01}
        times = {"began": began, "seen": began + 50, "gone": began + 50, "boot_seconds": 0}
        span = {"node": node["id"], "hourly_cost": 1, "idle_seconds": 1800, "deadline": None, **times}
        documents: dict[str, dict[str, object]]
        documents = {f"{job}/result.json": {**template, **own}, f"ledgers/r.{number}.json": {"spans": [span]}}
        for name, document in documents.items():
            path = home / "runs" / run / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"format": 1, **document}, indent=2))


def main() -> None:
    for count in (5_000, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            env = {**os.environ, "LAUNCHER_HOME": folder}
            flags = ["--provider=local", "--command=echo 5 it/s; sleep 2", r"--metric=(\d+) it/s", "--down", "--json"]
            template = json.loads(subprocess.check_output([*LAUNCHER, *flags, "--quiet"], env=env))
            store_jobs(Path(folder), template, count)
            seconds = []
            for _ in range(3):
                began = time.perf_counter()
                subprocess.run([*LAUNCHER, "history"], env=env, check=True, stdout=subprocess.DEVNULL)
                seconds.append(time.perf_counter() - began)
            print(f"{count} jobs: {sorted(seconds)[1]:.2f} s, the median of 3")


if __name__ == "__main__":
    main()
