"""What the idle switch takes for use, and what it does on a node whose disk would go with it."""

import shlex
import time

import pytest

import launcher
from launcher.bundled import ami_file
from launcher.providers.ec2 import launch_spec
from tests.helpers import cli, eventually, finish, install_program, log_containing, start_cli
from tests.jobs.transfer.test_s3_sync import Bucket

pytestmark = pytest.mark.namespaces
IDLE_SECONDS = 8
SENDS = """
import socket, time
server = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(server.getsockname())
receiver = server.accept()[0]
while True:
    sender.sendall(bytes(20000))
    receiver.recv(1 << 20)
    time.sleep(0.2)
"""
WORK = {
    "nothing": "sleep 9999",
    "polling": "while sleep 1; do :; done",
    "output": "while sleep 1; do echo step; done",
    "disk": "while sleep 1; do head -c 5000000 /dev/zero >data; done",
    "network": f"python -c {shlex.quote(SENDS)}",
    "gpu": "echo 60 >gpu-use; sleep 9999",
}
IDLE = {"nothing", "polling"}
SAVE = 'mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; echo 7 >"$LAUNCHER_CHECKPOINT_DIR"/state'


@pytest.fixture(autouse=True)
def long_limit(ec2, monkeypatch):
    """Leave time for the set-up, however slow the machine. Below 100 s, the switch looks every second."""
    monkeypatch.setenv("LAUNCHER_IDLE_MINUTES", "1.6")


@pytest.fixture
def short_grace(monkeypatch):
    """For nodes that this process launches, the ten minutes of grace are eight seconds."""
    monkeypatch.setattr(
        launch_spec, "ami_file", lambda name: ami_file(name).replace("\nGRACE_SECONDS=600", "\nGRACE_SECONDS=8")
    )


def node_folder(ec2, node):
    return ec2.home(node) / f".launcher-node/v1/{node}"


def set_limits(ec2, node, idle_seconds, deadline=0):
    (node_folder(ec2, node) / "limits").write_text(f"{int(time.time())} 1 {idle_seconds} {int(deadline)}\n")


def leave_unfetched(ec2, node):
    mark = node_folder(ec2, node) / "jobs/earlier/unfetched"
    mark.parent.mkdir(parents=True)
    mark.touch()


def state(ec2, node):
    return ec2.client.describe_instances(InstanceIds=[node])["Reservations"][0]["Instances"][0]["State"]["Name"]


def abandon(home, command, *flags, workers=1):
    process = start_cli(f"--num_workers={workers}", f"--command=echo began; {command}", *flags)
    for rank in range(workers):
        log_containing(home, f"worker/{rank}", "began")
    process.kill()
    finish(process)


def assert_only_the_idle_stop(ec2):
    nodes = sorted(launcher.status()[0].nodes, key=lambda node: node.name)
    work_of = {node.id: work for node, work in zip(nodes, WORK, strict=True)}

    def stopped():
        return {work_of[instance["InstanceId"]] for instance in ec2.instances("stopping", "stopped")}

    for node in work_of:
        set_limits(ec2, node, IDLE_SECONDS)
    eventually(lambda: stopped() >= IDLE)
    time.sleep(IDLE_SECONDS / 2)
    assert stopped() == IDLE


@pytest.fixture
def gpu(ec2):
    install_program(ec2.image, "nvidia-smi", "echo 0; cat /home/ubuntu/gpu-use")


@pytest.mark.slow
def test_a_task_without_a_launcher_counts_only_while_it_works(ec2, home, gpu, telemetry):
    cases = "".join(f"{rank}) {work};; " for rank, work in enumerate(WORK.values()))
    abandon(home, f"case $LAUNCHER_INDEX in {cases} esac", "--sample_seconds=0.5", workers=len(WORK))
    assert_only_the_idle_stop(ec2)


@pytest.mark.slow
def test_what_was_started_by_hand_counts_only_while_it_works(ec2, gpu):
    cluster = launcher.Cluster(num_workers=len(WORK), command="true").up()
    for node, work in zip(sorted(launcher.status()[0].nodes, key=lambda node: node.name), WORK.values(), strict=True):
        (ec2.home(node.id) / "work.sh").write_text(work)
    cluster.exec("nohup sh work.sh >nohup.out 2>&1 &")
    assert_only_the_idle_stop(ec2)


@pytest.mark.slow
def test_a_gpu_tool_that_hangs_does_not_hold_the_switch_up(ec2):
    install_program(ec2.image, "nvidia-smi", "exec sleep 9999")
    launcher.Cluster(num_ps=0, idle_minutes=0.05).up()
    eventually(lambda: ec2.instances("stopped"))


@pytest.mark.slow
@pytest.mark.parametrize(("last", "exit_code"), [("sleep 9999", 3), ("until [ -e go ]; do sleep 0.2; done", 0)])
def test_an_idle_spot_node_stays_until_attach_has_fetched_its_output(ec2, home, last, exit_code):
    abandon(home, f"echo weights >model; {SAVE}; {last}", "--spot", "--download=model")
    (node,) = ec2.ids("worker")
    (ec2.home(node) / "go").touch()
    set_limits(ec2, node, 2)
    eventually(lambda: list(node_folder(ec2, node).glob("jobs/*/attempt-1/worker/0/exit")))
    time.sleep(5)  # Well past the limit, which must have no effect.
    assert state(ec2, node) == "running"

    set_limits(ec2, node, 96)
    done = cli("attach", "default")
    assert (done.returncode, "was idle for --idle_minutes" in done.stderr) == (exit_code, exit_code == 3), done.stderr
    assert [path.read_text() for path in home.glob("runs/*/*/downloads/worker/0/model")] == ["weights\n"]
    assert [path.read_text() for path in home.glob("runs/*/*/checkpoints/state")] == ["7\n"]
    set_limits(ec2, node, 2)
    eventually(lambda: state(ec2, node) == "terminated")


@pytest.mark.slow
def test_idle_spot_nodes_end_by_themselves_once_their_output_is_in_s3(ec2, home):
    bucket = Bucket(ec2)
    flags = ("--spot", "--output=s3://bucket", "--instance_profile=launcher-data")
    abandon(home, f"{SAVE}$LAUNCHER_INDEX; sleep 9999", *flags, workers=2)
    for node in ec2.ids("worker"):
        set_limits(ec2, node, 3)
    eventually(lambda: not ec2.instances())
    (job,) = (path.parent.name for path in home.glob("runs/default/*/result.json"))
    for rank in range(2):
        assert bucket.read(f"default/{job}/attempt-1/worker/{rank}.log") == b"began\n"
        assert bucket.read(f"default/{job}/checkpoints/state{rank}") == b"7\n"


@pytest.mark.slow
def test_at_the_deadline_a_launcher_still_gets_the_files_of_a_spot_node(ec2, home):
    command = "trap 'exit 0' TERM; echo weights >model; echo began; while sleep 1; do echo step; done"
    process = start_cli("--spot", f"--command={command}", "--download=model", "--max_attempts=3")
    log_containing(home, "worker/0", "began")
    (node,) = ec2.ids("worker")
    set_limits(ec2, node, 96, deadline=time.time())
    done = finish(process)
    assert (done.returncode, "passed --max_hours" in done.stderr, "Attempt 2" in done.stderr) == (3, True, False)
    assert [path.read_text() for path in home.glob("runs/*/*/downloads/worker/0/model")] == ["weights\n"]
    eventually(lambda: state(ec2, node) == "terminated")


@pytest.mark.slow
def test_the_deadline_ends_a_spot_node_whose_output_nobody_fetches(ec2, short_grace):
    launcher.Cluster(num_ps=0, spot=True).up()
    (node,) = ec2.ids("worker")
    leave_unfetched(ec2, node)
    set_limits(ec2, node, 96, deadline := int(time.time()))
    eventually(lambda: state(ec2, node) == "terminated")
    assert time.time() >= deadline + 7


@pytest.mark.slow
def test_a_node_that_is_woken_past_its_deadline_stays_up_while_it_is_fetched_from(ec2, short_grace):
    cluster = launcher.Cluster(num_ps=0).up()
    (node,) = ec2.ids("worker")
    leave_unfetched(ec2, node)
    set_limits(ec2, node, 1, deadline=time.time() + 1)
    eventually(lambda: state(ec2, node) == "stopped")
    ec2.client.start_instances(InstanceIds=[node])
    eventually(lambda: state(ec2, node) == "running")
    assert cluster.exec("sleep 12; echo fetched")[0].output == "fetched\n"
    eventually(lambda: state(ec2, node) == "stopped")


def test_the_user_data_leaves_room_below_the_limit_of_ec2(ec2):
    (request,) = launcher.plan(num_ps=0).requests
    assert len(request["UserData"].encode()) < 15_000
