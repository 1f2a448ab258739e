"""Run one case beside a colleague's job, clean up as a user would, and check what must always hold."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr

import psutil

import launcher
from tests.campaign import faults
from tests.campaign.cases import PHASES, SCENARIOS
from tests.helpers import eventually, finish, job_of, job_processes, log_containing, script, start_cli

RUN, OWNER = "case", "me"
RATE = 201
WORK = script({"worker/0": [["steps", 10, 0.1], ["total"]]})
LIVE = ("pending", "running", "stopping", "stopped")
HARMLESS = ("", "lost_answer", "cut_link")
PATIENCE_SECONDS = 180


def abandon_job(home, *flags):
    process = start_cli(f"--run={RUN}", *flags, env={**os.environ, "LAUNCHER_HOME": str(home)})
    log = log_containing(home, "worker/0", "images/sec")
    process.kill()
    finish(process)
    return job_of(log)


class Colleague:
    """Has a run of the same name, with a job under way."""

    def __init__(self, rig):
        self._rig = rig
        endless = script({"worker/0": [["steps", 10**6, 1]]})
        self._job = abandon_job(rig.folder / "colleague", "--owner=colleague", "--num_ps=0", "--", *endless)
        self.at_first = self.now()

    def now(self):
        instances = [each for each in self._rig.instances() if each["Tags"]["launcher:owner"] == "colleague"]
        groups = [each for each in self._rig.own_groups() if _owner(each) == "colleague"]
        return instances, groups, job_processes(self._job)


class Trial:
    def __init__(self, rig, colleague, case):
        self.rig = rig
        self.case = case
        self.chance = random.Random(case.seed)
        self.ended = set()
        """Instances that the fault took away, with whatever they had not sent yet."""
        self._colleague = colleague
        self._home = rig.folder / "launcher-home"
        self._stale_seconds = self.chance.choice([0, 0, 0.5])
        self._said = io.StringIO()
        self._report = {"case": case, "struck": False, "phases": [], "logs": 0}

    def run(self):
        shutil.rmtree(self._home, ignore_errors=True)
        os.environ.update(LAUNCHER_HOME=str(self._home), LAUNCHER_OWNER=OWNER)
        try:
            with redirect_stderr(self._said):
                self._run_command(self.set_the_scene())
                self._check_status()
                self._clean_up()
                self._check_logs()
                self._check_outcome()
        except Exception as error:
            self._report["violation"] = f"{error!r}\n{self._said.getvalue()}"
        return self._report

    def instances(self, *states):
        return [each for each in self.rig.instances(*states) if each["Tags"]["launcher:owner"] == OWNER]

    def jobs(self):
        return [path.parent.name for path in self._home.glob(f"runs/{RUN}/*/result.json")]

    def set_the_scene(self):
        """Returns the faults that belong to the scenario."""
        rig, scenario = self.rig, self.case.scenario
        if scenario == "grow":
            launcher.Cluster(run=RUN).up()
            rig.client.stop_instances(InstanceIds=[self.instances()[-1]["InstanceId"]])
        if scenario in ("attach", "terminate"):
            longer = script({"worker/0@1": [["steps", 40, 0.1], ["total"]]})
            abandon_job(self._home, "--num_workers=2", "--", *longer)
        if scenario != "full_zone":
            return []
        return [{"action": "RunInstances", "code": "InsufficientInstanceCapacity", "skip": 1, "times": 1}]

    def _run_command(self, scenery):
        case, rig = self.case, self.rig
        words = [*SCENARIOS[case.scenario], f"--run={RUN}"]
        words += ["--", *WORK] if words[0].startswith("-") else []
        # It waits for a line, so that the fault can be told its process id first.
        held = ["sh", "-c", 'read -r _ && exec "$@"', "-", sys.executable, "-m", "launcher", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        rig.control("forget_the_past")
        with subprocess.Popen(held, **pipes) as process:
            at_call = [faults.api_fault(case, process.pid)] if case.at and case.at not in PHASES else []
            rig.configure(faults=[*at_call, *scenery], stale_seconds=self._stale_seconds)
            deadline = threading.Timer(PATIENCE_SECONDS, process.kill)
            deadline.start()
            print(file=process.stdin, flush=True)
            for line in process.stderr:
                self._said.write(line)
                for phase in (each for each in PHASES if line.startswith(each) and each not in self._report["phases"]):
                    self._report["phases"].append(phase)
                    if phase == case.at:
                        time.sleep(self.chance.choice([0, 0, 0.03, 0.1, 0.4]))
                        self._report["struck"] = faults.strike(self, process)
        assert deadline.is_alive(), "the command did not end"
        deadline.cancel()
        self._report["exit_code"] = process.returncode
        eventually(lambda: not self._launchers(), PATIENCE_SECONDS)
        self._said.writelines(path.read_text() for path in self._home.glob("runs/*/*/supervisor.log"))
        history = rig.control("history")
        self._report["calls"] = [call["Action"] for call in history["calls"]]
        self._report["struck"] |= bool(at_call and history["faults"][0]["times"] == 0)
        rig.configure(faults=[], stale_seconds=0)
        time.sleep(self._stale_seconds)

    def _launchers(self):
        found = (each for each in psutil.process_iter(["environ"]) if each.pid != os.getpid())
        return [each for each in found if (each.info["environ"] or {}).get("LAUNCHER_HOME") == str(self._home)]

    def _groups(self):
        placement_groups = self.rig.client.describe_placement_groups()["PlacementGroups"]
        return [each for each in (*self.rig.own_groups(), *placement_groups) if _owner(each) == OWNER]

    def _status(self):
        return [each for each in launcher.status(RUN) if each.owner == OWNER]

    def _results(self):
        return [json.loads(path.read_text()) for path in self._home.glob("runs/*/*/result.json")]

    def _check_status(self):
        shown = self._status()
        nodes = [node for status in shown for node in status.nodes]
        assert {node.id for node in nodes} >= {each["InstanceId"] for each in self.instances(*LIVE)}, "status"
        assert len({node.name for node in nodes}) == len(nodes), "a node was launched twice"
        for group in [] if nodes else self._groups():
            assert group.get("GroupId", group["GroupName"]) in str(shown), "status does not show a group"
        self._has_stopped_nodes = any(node.asleep for node in nodes)
        for result in self._results():
            if result["status"] != "running" and self.case.fault != "kill_9":
                assert not job_processes(result["job"]), "a job that has ended has processes"

    def _clean_up(self):
        # Stopped nodes give up their logs only to attach, as terminate says.
        if self._has_stopped_nodes or self.chance.random() < 0.5:
            attached = finish(start_cli("attach", RUN))
            self._said.write(attached.stderr)
            if self.case.fault == "kill_9" and "Attempt 1" in self._report["phases"]:
                assert attached.returncode == 0, "attach did not bring the job to its result"
        launcher.terminate(run=RUN)
        assert not (self.instances(*LIVE) or self._groups() or self._status()), "terminate left something"
        eventually(lambda: not any(map(job_processes, self.jobs())), 5)
        assert self._colleague.now() == self._colleague.at_first, "the colleague's run was touched"
        assert not self.rig.control("history")["denied"], "the policy does not cover a call"

    def _check_logs(self):
        for job in self.jobs():
            for on_node in self.rig.folder.glob(f"i-*/home/.launcher-node/v1/*/jobs/{job}/attempt-*/*/*/log"):
                attempt, role, index = on_node.parts[-4:-1]
                here = (self._home / f"runs/{RUN}/{job}/{attempt}/{role}/{index}.log").read_bytes()
                can_wake = self.case.variant == "stopped_by_aws" and self.case.scenario != "terminate"
                is_lost = on_node.parts[-7] in self.ended and not can_wake
                assert on_node.read_bytes()[: len(here) if is_lost else None] == here, f"{on_node} differs"
                self._report["logs"] += 1

    def _check_outcome(self):
        case, said = self.case, self._said.getvalue()
        results = self._results()
        assert not re.search(r"(?m)Unexpected|^Traceback", said), "a crash"
        for result in results:
            assert result["images_per_sec"] == (RATE if result["status"] == "succeeded" else None), "a wrong number"
        assert self._report["exit_code"] in {"ctrl_c": (0, 130, -2), "kill_9": (0, -9)}.get(case.fault, (0, 1, 3))
        is_harmless = case.fault in HARMLESS or case.variant in ("throttled", "server_error")
        is_mended = case.at == "Running" and case.variant in ("reclaimed", "stopped_by_aws", "reboot")
        if is_mended and "The nodes were kept" in said:  # The job finished as its ps stopped, with output unfetched.
            assert [each["status"] for each in results] == ["succeeded"], "the job did not get over the fault"
        elif is_harmless or is_mended or case.fault == "kill_task":
            assert self._report["exit_code"] == 0, "the command did not get over the fault"
        if is_harmless and case.scenario != "terminate":
            assert [(each["status"], each["attempts"]) for each in results] == [("succeeded", 1)], "the job suffered"
        assert self._report["logs"] or not is_harmless, "no log was compared"
        made = len(self.instances("terminated", "shutting-down"))
        # A node that is lost before all are up makes the launch roll back and start over.
        starts_over = case.variant in ("reclaimed", "stopped_by_aws") and case.at != "Running"
        spare = 3 if starts_over else case.variant == "reclaimed"
        assert made <= (5 if case.scenario == "full_zone" else 3) + spare, f"{made} instances were made"


def _owner(group):
    return next(tag["Value"] for tag in group["Tags"] if tag["Key"] == "launcher:owner")
