"""Each node is prepared at its own pace, and one failure stops all of them."""

import re
import signal

import pytest

import launcher
from tests.helpers import cli, eventually, finish, job_of, job_processes, log_containing, output, start_cli, write
from tests.jobs.prepare.test_preparer import BROKEN, ON_NODE
from tests.rigs.shared_storage import default_subnet, make_efs, mountable_folder

WAITS = "echo waiting; sleep 600"


@pytest.fixture
def finish_booting(ec2):
    """No node lets the launcher in until this is called with its name. It returns the node's home."""
    ec2.configure(boot={"reject": 600})

    def admit(name):
        role, index = name.split("/")
        node = eventually(lambda: ec2.ids(role)[int(index) :])[0]
        keys = ec2.folder / node / "authorized_keys"
        eventually(keys.exists)
        keys.write_text((ec2.folder / node / "key_pair.pub").read_text())
        return ec2.home(node)

    return admit


@pytest.mark.slow
def test_an_early_node_is_prepared_while_the_first_still_boots(ec2, finish_booting, tmp_path, capsys):
    (ec2.program / "variable_mgr.py").write_text(BROKEN)
    (tmp_path / "sent").write_text("made\n")
    job = launcher.Cluster().start(upload=f"{tmp_path}/sent:~/sent", setup="cat ~/sent | tee -a ~/count")
    early = finish_booting("ps/0")
    eventually((early / ON_NODE / "variable_mgr.py.orig").exists)
    assert not (ec2.home(*ec2.ids("worker")) / ".launcher-node").exists()
    late = finish_booting("worker/0")
    assert job.wait().attempts == 1
    assert [(home / "count").read_text() for home in (early, late)] == ["made\n", "made\n"]
    shown = capsys.readouterr().err
    phases = re.findall(r"(?m)^(Connecting|Uploading|Running the setup|Preparing nodes) 2/2$", shown)
    assert phases == ["Connecting", "Uploading", "Running the setup", "Preparing nodes"]
    assert re.findall(r"(?m)^(\S+) \| made$", shown) == ["setup_ps/0"]


@pytest.mark.slow
def test_a_node_stages_its_data_while_another_is_in_its_setup(ec2):
    ec2.s3.create_bucket(Bucket="data")
    ec2.s3.put_object(Bucket="data", Key="set/a", Body=b"rows")
    job = launcher.Cluster(num_workers=2, instance_profile="launcher-data").start(
        setup='[ "$NODE_RANK" = 1 ] || until [ -e ~/go ]; do sleep 0.1; done',
        data_dir="s3://data/set",
        command='cat "$LAUNCHER_DATA_DIR/a"',
    )
    slow, fast = map(ec2.home, eventually(lambda: len(ids := ec2.ids("worker")) == 2 and ids))
    eventually(lambda: list(fast.glob(".launcher-node/v1/*/data/*/a")))
    (slow / "go").touch()
    assert output(job.wait()) == "rows"


@pytest.mark.slow
def test_an_early_failure_is_told_at_once_and_stops_every_setup(ec2, finish_booting, home, capsys):
    job = launcher.Cluster(num_workers=3).start(
        setup=f'touch ~/begun; if [ "$NODE_RANK" = 2 ]; then echo broken; exit 3; fi; {WAITS}', command="true"
    )
    finish_booting("worker/1")
    name = job_of(log_containing(home, "setup_worker/1", "waiting"))
    finish_booting("worker/2")
    shown = []
    eventually(lambda: shown.append(capsys.readouterr().err) or "Waiting for the other nodes" in "".join(shown))
    assert re.search(r"(?s)setup_worker/2 exited with code 3.*Its log: .*setup_worker/2.log.*broken", "".join(shown))
    eventually(lambda: not job_processes(name))
    late = finish_booting("worker/0")
    with pytest.raises(launcher.JobFailed, match="setup_worker/2 exited with code 3"):
        job.wait()
    assert (len(ec2.instances()), (late / "begun").exists()) == (3, False)


def test_a_failure_has_stopped_the_other_setups_when_it_is_raised(ec2, home):
    fails = "until [ -e ~/go ]; do sleep 0.1; done; exit 3"
    job = launcher.Cluster(num_workers=2).start(setup=f'[ "$NODE_RANK" = 0 ] || {{ {fails}; }}; {WAITS}', command=":")
    name = job_of(log_containing(home, "setup_worker/0", "waiting"))
    (ec2.home(ec2.ids("worker")[1]) / "go").touch()
    with pytest.raises(launcher.JobFailed, match="setup_worker/1 exited with code 3"):
        job.wait()
    assert not job_processes(name)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "cancel", "lost node"])
def test_a_launch_that_ends_during_the_boot_stops_the_early_setup_and_rolls_back(ec2, finish_booting, home, ending):
    setup = f"trap 'echo told to stop; exit 1' TERM; {WAITS} & wait"
    process = start_cli("--num_workers=2", "--command=true", f"--setup={setup}", "--max_attempts=1")
    finish_booting("worker/1")
    log = log_containing(home, "setup_worker/1", "waiting")
    if ending == "ctrl-c":
        process.send_signal(signal.SIGINT)
    elif ending == "cancel":
        cli("cancel", "default")
    else:
        ec2.control("end", instance=ec2.ids("worker")[0], reason="Client.UserInitiatedShutdown")
    done = finish(process)
    assert done.returncode
    assert ("Rolling back" in done.stderr, "Fix --setup" in done.stderr) == (True, False)
    assert "told to stop" in log.read_text()
    assert (ec2.instances(), job_processes(job_of(log))) == ([], {})


def test_nodes_on_one_machine_take_turns_in_order_and_are_probed_after_all_setups(local, tmp_path):
    setup = f"cd {tmp_path}; echo $NODE_RANK >>turns; sleep 0.2; echo $NODE_RANK >>turns"
    last = f'[ "$NODE_RANK" != 2 ] || echo : >{tmp_path}/activate'
    result = launcher.launch(num_workers=3, setup=[setup, last], activate=f"{tmp_path}/activate", command="true")
    assert (result.status, (tmp_path / "turns").read_text().split()) == ("succeeded", list("001122"))


@pytest.mark.slow
@pytest.mark.namespaces
def test_nodes_wait_for_what_the_first_puts_on_their_shared_volume(ec2, finish_booting, tmp_path):
    write(tmp_path / "set", {"activate": "export MADE=yes"})
    with mountable_folder(ec2):
        efs = make_efs(ec2, [default_subnet(ec2, "us-east-1b")])
        job = launcher.Cluster(volume=f"efs:{efs}:/tmp/efs", num_workers=2).start(
            upload=f"{tmp_path}/set:/tmp/efs/set",
            setup='cd /tmp/efs/set; if [ "$NODE_RANK" = 0 ]; then sleep 2; cp activate ..; fi',
            activate="/tmp/efs/activate",
            command="echo $MADE",
        )
        eventually((finish_booting("worker/1") / "mounts.log").exists)
        finish_booting("worker/0")
        assert output(job.wait(), 1) == "yes\n"
