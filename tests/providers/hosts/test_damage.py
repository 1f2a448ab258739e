"""No damaged file, and no read-only home, keeps a run on hosts from being found and ended."""

import pytest

import launcher
from tests.helpers import job_processes
from tests.providers.damage import cli_with_read_only, leave_a_job_running
from tests.rigs.workstations import start_workstations


@pytest.fixture
def host(ec2, monkeypatch):
    return start_workstations(ec2, monkeypatch, 1)[0]


@pytest.mark.parametrize("text", ["", pytest.param('{"format": 1}', marks=pytest.mark.slow)])
def test_this_computers_copy_stands_in_for_a_damaged_file_on_the_host(host, home, text):
    job = leave_a_job_running(home, f"--hosts={host}")
    (folder,) = host.node_folders()
    (folder / "node.json").write_text(text)
    assert [node.name for node in launcher.status("default")[0].nodes] == ["worker/0"]
    assert len(launcher.terminate(run="default")) == 1
    assert (job_processes(job), host.node_folders()) == ({}, [])


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["hosts/*.json", "runs/*/place-*.json", "runs/*/*/*.json", "**/*.json"])
def test_damaged_files_on_this_computer(host, home, pattern):
    job = leave_a_job_running(home, f"--hosts={host}")
    for path in home.glob(pattern):
        path.write_text("")
    where = {"hosts": str(host)} if pattern == "**/*.json" else {}  # Then nothing is left that names the host.
    assert [node.name for node in launcher.status("default", **where)[0].nodes] == ["worker/0"]
    assert len(launcher.terminate(run="default", **where)) == 1
    assert (job_processes(job), host.node_folders()) == ({}, [])


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_read_only_home(host, home):
    job = leave_a_job_running(home, f"--hosts={host}")
    done = cli_with_read_only(home, "terminate", "default", "--yes")
    assert (done.returncode, job_processes(job), "--force" in done.stderr) == (3, {}, True), done.stderr
    done = cli_with_read_only(home, "terminate", "default", "--yes", "--force")
    assert (done.returncode, host.node_folders()) == (0, []), done.stderr
    done = cli_with_read_only(home, "status", "default")
    assert (done.returncode, "worker/0" in done.stdout) == (0, False), done.stderr
