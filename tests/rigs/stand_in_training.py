"""Saves sharded checkpoints as a two-rank training job does, without PyTorch: stand_in_training.py OUTSIDE [QUIRK].

OUTSIDE is a folder that both ranks see and that is on no node's disk. They meet there, and keep a ledger there of
what they load, write and give up. With the quirk `fails` rank 0 ends in an error, and with `unreadable` rank 1 leaves
an output file that cannot be downloaded.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

STEPS, STEPS_KEPT = 4, 3
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", "2.5"))
outside, quirks = Path(sys.argv[1]), sys.argv[2:]
checkpoints, out = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"]), Path("out")
rank, attempt = int(os.environ["RANK"]), int(re.search(r"attempt-(\d+)", os.environ["LAUNCHER_TASK_TOKEN"])[1])


def note(event, **details):
    with (outside / "ledger").open("a") as ledger:
        ledger.write(
            json.dumps({"event": event, "rank": rank, "attempt": attempt, "time": time.time(), **details}) + "\n"
        )


def barrier(name):
    (outside / f"{attempt}-{name}-{rank}").touch()
    while not (outside / f"{attempt}-{name}-{1 - rank}").exists():
        time.sleep(0.05)


def text_of(path, writer):
    """Return what that rank writes there in this attempt. No two files have the same text."""
    return f"{path.parent.name}/{path.name} by rank {writer} in attempt {attempt}\n"


def give_up(path):
    if path.exists():
        note("gave up", text=path.read_text())


def write(path, text=None, *, atomically=False):
    text = text or text_of(path, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp") if atomically else path
    give_up(path)
    with draft.open("w") as file:
        print(text[:9], end="", file=file, flush=True)
        time.sleep(STEP_SECONDS / 50)
        file.write(text[9:])
    draft.replace(path)
    note("wrote", name=f"{path.parent.name}/{path.name}", text=text, is_checkpoint=checkpoints in path.parents)


def load():
    """Return the latest step that has its metadata, and note all that is wrong with any such step."""
    files = {str(path.relative_to(checkpoints)): path.read_text() for path in checkpoints.rglob("*") if path.is_file()}
    saved = {int(name[5]): json.loads(text) for name, text in files.items() if name.endswith("/metadata")}
    flaws = []
    for step, metadata in saved.items():
        expected = {"shard-0": metadata["shards"][0], "shard-1": metadata["shards"][1], "rng": metadata["rng"][rank]}
        for name, text in expected.items():
            if files.get(f"step-{step}/{name}") != text:
                flaws.append(f"step-{step}/{name} is {files.get(f'step-{step}/{name}')!r}, not {text!r}")
    if "latest" in files and f"{files['latest'].split()[0]}/metadata" not in files:
        flaws.append(f"latest names a step that is not there: {files['latest']!r}")
    shared = {name: "" if name.endswith("/rng") else text for name, text in files.items()}
    note("loaded", step=max(saved, default=0), flaws=flaws, files=shared)
    return max(saved, default=0)


def save(step):
    folder = checkpoints / f"step-{step}"
    write(folder / f"shard-{rank}")
    write(folder / "rng")  # Both ranks use this name.
    barrier(f"shards-{step}")
    if rank == 0:
        metadata = {
            "shards": [text_of(folder / f"shard-{writer}", writer) for writer in (0, 1)],
            "rng": [text_of(folder / "rng", writer) for writer in (0, 1)],
        }
        write(folder / "metadata", json.dumps(metadata), atomically=True)
        write(checkpoints / "latest", f"{folder.name} in attempt {attempt}\n", atomically=True)
    barrier(f"metadata-{step}")


def remove(step):
    for pattern in ("metadata", "*"):
        for path in checkpoints.glob(f"step-{step}/{pattern}"):
            give_up(path)
            path.unlink()
        barrier(f"removed-{step}-{pattern}")


first = load() + 1
if rank == 0:
    write(out / "model", f"untrained in attempt {attempt}\n")
if rank == 1 and "unreadable" in quirks:
    write(out / f"private-{attempt}")
    (out / f"private-{attempt}").chmod(0)
barrier("loaded")
for step in range(first, STEPS + 1):
    time.sleep(STEP_SECONDS if step > first else 0)
    print(f"saving step {step}", flush=True)
    save(step)
    if step > STEPS_KEPT:
        remove(step - STEPS_KEPT)
    write(out / f"metrics-{step}-{rank}")
    print(f"saved step {step}", flush=True)
if rank == 0 and "fails" in quirks:
    sys.exit("ValueError: the loss is not a number")
if rank == 0:
    write(out / "model", f"trained in attempt {attempt}\n")
