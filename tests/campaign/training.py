"""A training job's files in one case: where they are, and what must hold for them."""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from tests.campaign.ledger import Ledger
from tests.helpers import REPOSITORY
from tests.rigs.hosts import OUTSIDE

BUCKET = "bucket"
USERS_MODEL = "the user's own model\n"
LARGEST_BYTES = 2**16
SPARE_COPIES = "/checkpoint-sync/"


def install(rig):
    """Call it before any instance boots."""
    shutil.copy(REPOSITORY / "tests/rigs/stand_in_training.py", rig.folder / "image/train.py")
    (rig.folder / OUTSIDE).mkdir()
    rig.s3.create_bucket(Bucket=BUCKET)


class Training:
    def __init__(self, rig, home, output, quirk):
        self._rig = rig
        self._home = home
        self._output = output
        self._quirk = quirk
        self._outside = rig.folder / OUTSIDE / "job"
        self._users = rig.folder / "users-files"
        self._ledger = Ledger(self._outside)
        self._destroyed = {}
        """The texts that were only on a disk which a fault took away, and when it did."""
        self._has_lost_disk = False

    def set_the_scene(self):
        for folder in (self._outside, self._users):
            shutil.rmtree(folder, ignore_errors=True)
        self._outside.mkdir()
        (self._outside / "ledger").touch()
        for path in (self._outside, self._outside / "ledger"):
            path.chmod(0o777)
        (self._users / "local").mkdir(parents=True)
        (self._users / "local/model").write_text(USERS_MODEL)
        if keys := [{"Key": key} for key in self._keys()]:
            self._rig.s3.delete_objects(Bucket=BUCKET, Delete={"Objects": keys})

    def flags(self):
        outputs = {
            "": [],
            "folder": [f"--output={self._users / 'output'}"],
            "s3": [f"--output=s3://{BUCKET}", "--instance_profile=launcher-data"],
        }
        command = f"python -I -S train.py {self._outside} {self._quirk}"
        download = f"--download=out:{self._users / 'local'}"
        return [f"--command={command}", download, "--telemetry=false", *outputs[self._output]]

    def lose_disk(self, instance, others):
        """Excuse exactly those files that are now on that instance and nowhere else."""
        self._has_lost_disk = True
        self._destroyed.update(dict.fromkeys(self._on_disk(instance) - self._texts(others), time.time()))

    def holds_something(self, instance):
        only_on_nodes = {entry["text"] for entry in self._ledger.missing(lambda: self._texts([]))}
        return bool(only_on_nodes & self._on_disk(instance))

    def check(self, instances, results):
        """Check the files, given the instances that still exist. Return figures."""
        missing = self._ledger.missing(lambda: self._texts(instances))
        lost = [entry["text"] for entry in missing if entry["text"] not in self._destroyed]
        assert not lost, f"files were lost: {lost}"
        self._ledger.check_loads(may_go_back=self._has_lost_disk)
        self._check_local(results, is_fetched=not (instances or self._has_lost_disk))
        ages = [self._destroyed[entry["text"]] - entry["time"] for entry in missing if entry["is_checkpoint"]]
        retries = [load for load in self._ledger.entries("loaded") if load["attempt"] > 1 and load["rank"] == 0]
        return {
            "files": len(self._ledger.entries("wrote")),
            "destroyed": len(missing),
            "oldest destroyed": max(ages, default=0),
            "retries": len(retries),
            "resumed": sum(load["step"] > 0 for load in retries),
        }

    def _check_local(self, results, *, is_fetched):
        local = {path.name: path.read_text() for path in (self._users / "local").iterdir()}
        assert USERS_MODEL in self._texts([]), "the user's own file was lost"
        if not any(result["status"] == "succeeded" for result in results):
            assert local == {"model": USERS_MODEL}, f"a job that did not succeed changed LOCAL: {local}"
        elif is_fetched:
            assert local["model"].startswith("trained"), f"LOCAL did not get the job's model: {local}"
        else:
            assert not local["model"].startswith("untrained"), "LOCAL got an unfinished model"

    def _texts(self, instances):
        """Return the text of every file on this computer, in S3 and on these instances."""
        here = {**_read_folder(self._home), **_read_folder(self._users)}
        # A hidden folder holds a download that is under way, where no user would look.
        texts = _findable({name: text for name, text in here.items() if "/." not in name})
        keys = [key for key in self._keys() if not key.endswith(".log")] if self._output == "s3" else []
        objects = {}
        for key in keys:
            with suppress(self._rig.s3.exceptions.NoSuchKey):
                objects[key] = self._rig.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read().decode()
        return texts.union(_findable(objects), *map(self._on_disk, instances))

    def _on_disk(self, instance):
        return _findable(_read_folder(self._rig.home(instance)))

    def _keys(self):
        return [found["Key"] for found in self._rig.s3.list_objects_v2(Bucket=BUCKET).get("Contents", [])]


def _read_folder(root):
    files = {}
    for folder, _, names in os.walk(root):
        for path in (Path(folder, name) for name in names):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size < LARGEST_BYTES:
                    files[f"/{path.relative_to(root)}"] = path.read_text(errors="replace")
    return files


def _findable(files):
    """Return the texts. One of the launcher's spare copies counts only once an index gives it a name."""
    indexes = "".join(text for name, text in files.items() if SPARE_COPIES in name and "/index" in name)
    return {
        text
        for name, text in files.items()
        if SPARE_COPIES not in name or hashlib.sha256(text.encode()).hexdigest() in indexes
    }
