"""A new provider or workload needs its own code and one entry in a registry, and nothing else."""

import json
import re
import shutil
import signal
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import pytest

import launcher
from launcher.cli.main import main
from launcher.providers.base import Acquired, Provider, ProviderPlan, node_names
from launcher.providers.registry import PROVIDERS
from launcher.providers.spec import ProviderSpec
from launcher.remote.process import ProcessShell
from launcher.settings.declaration import setting
from launcher.state.locations import Location
from launcher.types import Node, Task
from launcher.workloads.base import Workload
from launcher.workloads.logs import LogReader, Step
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.spec import WorkloadSpec
from tests.helpers import REPOSITORY


@dataclass(frozen=True)
class CountSettings:
    """Counting"""

    sheep: int = setting(3, "how many sheep each worker counts in a second", ge=1)


class CountLog(LogReader):
    def feed(self, line):
        if found := re.fullmatch(r"counted (\d+)", line):
            self.last_step = Step(1, float(found[1]), unit="sheep/s")
        return super().feed(line)


class Count(Workload):
    def tasks(self, placements):
        argv = ("echo", "counted", str(self.given.of(CountSettings).sheep))
        return [Task(name=placed.slot.name, node=placed.slot.node, kind="main", argv=argv) for placed in placements]

    def reader(self, task):
        return CountLog(task)


@dataclass(frozen=True)
class ShelfSettings:
    """The shelf"""

    shelf: str = setting("", "folder that holds the nodes")


class ShelfProvider(Provider):
    """Keeps each node as the folder SHELF/RUN/ROLE/INDEX."""

    @property
    def _shelf(self):
        return Path(self._settings.of(ShelfSettings).shelf)

    def location(self):
        settings = {"provider": "shelf", "owner": self.owner, "shelf": str(self._shelf)}
        return Location(description="on the shelf", settings=settings)

    def gpus_per_worker(self):
        return 0

    def plan(self, slots):
        return ProviderPlan(slots=slots, reused=[node for node in self.own_nodes() if node.name in node_names(slots)])

    def acquire(self, plan, job, kept):
        folders = [self._shelf / self.run / name for name in node_names(plan.slots)]
        new = [folder for folder in folders if not folder.exists()]
        for folder in new:
            folder.mkdir(parents=True)
        return Acquired(nodes=list(map(self._node, folders)), created=list(map(self._node, new)))

    def nodes(self, *, run=None, key_name=None):
        return [self._node(folder) for folder in self._shelf.glob(f"{run or '*'}/*/*")]

    def release(self, nodes):
        for node in nodes:
            shutil.rmtree(self._shelf / node.run / node.name)

    def shell(self, node, gpus=0):
        return ProcessShell(node, self._shelf / node.run / node.name)

    def _node(self, folder):
        run, role, index = folder.parts[-3:]
        return Node(
            id=f"{run}-{role}-{index}",
            provider="shelf",
            run=run,
            owner=self.owner,
            name=f"{role}/{index}",
            state="running",
            type="folder",
            launched=datetime.now(timezone.utc),
            private_address="127.0.0.1",
        )


COUNT = WorkloadSpec(name="count", workload=f"{__name__}:Count", settings=(CountSettings,))
SHELF = ProviderSpec(
    name="shelf", provider=f"{__name__}:ShelfProvider", settings=(ShelfSettings,), located_by=("shelf",)
)


@pytest.fixture
def toy(monkeypatch, tmp_path):
    """Register both, and return the keywords that choose them."""
    monkeypatch.setitem(WORKLOADS, COUNT.name, COUNT)
    monkeypatch.setitem(PROVIDERS, SHELF.name, SHELF)
    return {"workload": "count", "provider": "shelf", "shelf": tmp_path / "shelf"}


def test_they_launch_and_are_found_again_by_the_runs_name(toy, telemetry):
    result = launcher.launch(**toy, run="flock", num_workers=2, sheep=5)

    assert (result.provider, result.workload, result.throughput) == ("shelf", "count", 10)
    assert "10.00 sheep/s" in repr(result)
    assert "sheep/s" in result._repr_html_()
    assert list(result.steps()["throughput"]) == [5, 5]
    assert [node.name for node in launcher.status("flock")[0].nodes] == ["worker/0", "worker/1"]
    assert launcher.attach("flock").wait().job == result.job
    assert len(launcher.terminate(run="flock")) == 2
    assert not list(toy["shelf"].glob("*/*/*"))


def test_their_settings_are_flags_and_variables(toy, monkeypatch, capfd):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # The handlers are pytest's.
    monkeypatch.setenv("LAUNCHER_SHELF", str(toy["shelf"]))

    assert main(["--help"]) == 0
    assert "how many sheep each worker counts" in capfd.readouterr().out
    assert main(["--provider=shelf", "--workload=count", "--sheep=7", "--down", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["throughput"] == 7
    with pytest.raises(launcher.SettingsError, match="sheep cannot be 0"):
        launcher.plan(**toy, sheep=0)


def test_their_settings_are_swept_and_reported(toy):
    results = launcher.sweep({**toy, "sheep": [2, 4]})

    assert "sheep/s" in str(launcher.report(results))
    rows = launcher.report(results).rows
    assert [(row["options"]["sheep"], row["throughput"]) for row in rows] == [(2, 2), (4, 4)]
    assert not list(toy["shelf"].glob("*/*/*"))


def test_a_jobs_record_keeps_the_workloads_settings(toy):
    result = launcher.launch(**toy, sheep=5, down=True)

    assert result.settings["sheep"] == 5


def test_parameter_servers_are_refused_if_the_workload_has_none(toy):
    with pytest.raises(launcher.SettingsError, match="count workload has no parameter servers"):
        launcher.plan(**toy, num_ps=2)


def test_the_shipped_workloads_run_on_the_new_provider(toy):
    assert launcher.launch(provider="shelf", shelf=toy["shelf"], command="true", down=True).status == "succeeded"


@pytest.mark.parametrize(("package", "registry"), [("providers", PROVIDERS), ("workloads", WORKLOADS)])
def test_no_other_package_compares_their_names(package, registry):
    name = f"""["'](?:{"|".join(registry)})["']"""
    comparison = re.compile(rf"\.{package[:-1]}(?:\.name)? (?:[=!]=|in|not in) [(\[{{]?{name}")
    sources = [path for path in REPOSITORY.glob("launcher/**/*.py") if package not in path.parts]

    assert len(sources) > 100
    assert [str(path) for path in sources if comparison.search(path.read_text())] == []
