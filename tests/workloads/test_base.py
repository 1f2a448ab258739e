"""What a new workload gets without code of its own."""

import pytest

import launcher
from launcher.settings.groups import TaskSettings
from launcher.workloads.base import Workload
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.spec import WorkloadSpec


class Lister(Workload):
    def tasks(self, placements):
        return [placement.task(["ls", self.given.task.data_dir]) for placement in placements]


def plan(monkeypatch, groups, **keywords):
    spec = WorkloadSpec(name="lister", workload=f"{__name__}:Lister", settings=groups)
    monkeypatch.setitem(WORKLOADS, spec.name, spec)
    return launcher.plan(provider="local", workload="lister", data_dir="/data", **keywords)


def test_a_workload_that_lists_the_task_settings_gets_and_records_them(monkeypatch):
    planned = plan(monkeypatch, (TaskSettings,))
    assert planned.commands == {"worker/0": "ls /data"}
    assert planned.workload.settings["data_dir"] == "/data"


def test_the_settings_that_it_does_not_list_are_refused(monkeypatch):
    with pytest.raises(launcher.SettingsError, match="does not use data_dir"):
        plan(monkeypatch, ())
    with pytest.raises(launcher.SettingsError, match=r"does not use model\."):
        plan(monkeypatch, (TaskSettings,), model="vgg16")
