"""The idle switch in a pod, on a real cluster."""

import json
import time

import pytest

import launcher
from tests.helpers import cli, eventually, finish, log_containing, start_cli

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
NODE_FOLDER = "~/.launcher-node/v1/*"


def pods(k8s):
    """Return the names of the pods that run, by rank."""
    items = json.loads(k8s("get", "pods", "--output=json"))["items"]
    return sorted(pod["metadata"]["name"] for pod in items if pod["status"]["phase"] == "Running")


def run_in(k8s, pod, command):
    return k8s("exec", pod, "--", "sh", "-c", f"cd {NODE_FOLDER} && {command}")


def test_an_idle_pod_stays_until_its_output_is_fetched_and_a_busy_one_works_on(k8s, home):
    work = "case $LAUNCHER_INDEX in 0) sleep 9999;; 1) while sleep 1; do head -c 5000000 /dev/zero >data; done;; esac"
    command = f"--command=echo weights >model; echo began; {work}"
    process = start_cli(command, "--num_workers=2", "--download=model", "--idle_minutes=1.6")
    for task in ("worker/0", "worker/1"):
        log_containing(home, task, "began")
    process.kill()
    finish(process)
    idle, busy = pods(k8s)
    for pod in (busy, idle):
        run_in(k8s, pod, 'echo "$(date +%s) 1 6 0" >limits')
    eventually(lambda: "worker/0 is stopped, because of idle_minutes" in k8s("logs", idle))
    time.sleep(3)  # No event shows that a pod stays, so its switch gets a few rounds in which to end it.
    assert (pods(k8s), k8s("logs", busy)) == ([idle, busy], "")

    done = cli("attach", "default")
    assert (done.returncode, "was idle for --idle_minutes" in done.stderr) == (3, True), done.stderr
    downloads = home.glob("runs/*/*/downloads/worker/*/model")
    assert [path.read_text() for path in downloads] == ["weights\n"] * 2, done.stderr
    eventually(lambda: not pods(k8s))


def test_pods_keep_their_deadline_until_it_is_lifted(k8s, capsys):
    def deadlines():
        return {int(run_in(k8s, pod, "cat limits").split()[3]) for pod in pods(k8s)}

    launcher.launch(command="true")
    launcher.launch(command="true", max_hours=1)
    (deadline,) = deadlines()
    assert deadline > time.time() + 3000
    launcher.launch(command="true", num_workers=2)
    assert (len(pods(k8s)), deadlines()) == (2, {deadline})
    assert "The run keeps its deadline" in capsys.readouterr().err
    k8s("annotate", "jobs", "--all", "launcher/deadline-")  # As release 0.1.0 left them.
    launcher.launch(command="true")
    assert deadlines() == {deadline}
    launcher.launch(command="true", max_hours=0)
    launcher.launch(command="true")
    assert deadlines() == {0}
