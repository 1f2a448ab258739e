"""--run_on=first with real OpenSSH, Open MPI and pdsh: what the ranks get, and that nothing outlasts the job."""

import shutil
import time
from pathlib import Path

import pytest

import launcher
from launcher.workloads.command.peer_ssh import common_subnet
from tests.helpers import cli, eventually, finish, job_of, job_processes, log_containing, output, start_cli, write

MPIRUN = 'mpirun --hostfile "$LAUNCHER_HOSTFILE" --bind-to none'
SECOND = '$(sed -n "2s/ .*//p" "$LAUNCHER_HOSTFILE")'
"""The second worker's address."""
FLAGS = ("--run_on=first", "--num_workers=2")


def on_two_nodes(test):
    needs_mpi = pytest.mark.skipif(
        not (shutil.which("mpirun") and shutil.which("pdsh")),
        reason="needs Open MPI and pdsh, which `scripts/test --all` installs",
    )
    return pytest.mark.slow(pytest.mark.namespaces(needs_mpi(test)))


def launch(command, **settings):
    return launcher.launch(command=command, **{"run_on": "first", "num_workers": 2, **settings})


def files_with_a_key(ec2, home):
    folders = [home, *map(ec2.home, ec2.ids("worker"))]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if b"PRIVATE KEY" in path.read_bytes()]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["plan", "--provider=local"], "--run_on=first is for starting ranks on other machines"),
        (["plan", "--provider=local", "--num_ps=1"], "--run_on=first has no parameter servers"),
        (["export", "kubernetes", "--image=busybox"], "An export cannot do run_on=first"),
    ],
)
def test_where_it_cannot_work_it_is_refused(words, message):
    done = cli(*words, *FLAGS, "--command=true")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("addresses", "subnet"),
    [
        (["172.31.0.5", "172.31.0.6"], "172.31.0.4/30"),
        (["172.31.15.9", "172.31.0.6", "172.31.3.1"], "172.31.0.0/20"),
        (["172.31.0.5"], ""),
        (["10.0.0.1", "192.168.0.1"], ""),
        (["<worker/0>", "<worker/1>"], ""),
    ],
)
def test_open_mpi_is_kept_to_the_network_that_the_workers_share(addresses, subnet):
    assert common_subnet(addresses) == subnet


def test_a_plan_shows_no_key_and_counts_all_gpus(ec2, monkeypatch):
    monkeypatch.delenv("LAUNCHER_DEVICE")
    plan = launcher.plan(command="mpirun x", run_on="first", num_workers=2, worker_type="g4dn.12xlarge")
    assert (plan.gpus, "KEY" in str(plan.commands)) == (8, False)
    assert ["mpirun x" in line for line in plan.commands.values()] == [True, False]


@on_two_nodes
def test_every_rank_has_the_jobs_folder_environment_and_checkpoints(ec2, tmp_path):
    write(ec2.image, {"env/bin/activate": "export ACTIVE=yes", ".ssh/config": "Host *\n  Port 9\n"})
    rank = """mkdir -p "$1"; echo saved >"$1/rank-$OMPI_COMM_WORLD_RANK"
echo "rank $OMPI_COMM_WORLD_RANK $NODE_RANK ${RANK-none} $SECRET $ACTIVE $GLOO_SOCKET_IFNAME $PWD $(command -v python)"
echo 10 tok/s"""
    result = launch(
        'echo "here $PWD $(command -v python)"; ssh -TG elsewhere | grep ^port; '
        f"{MPIRUN} sh rank.sh $LAUNCHER_CHECKPOINT_DIR",
        upload=write(tmp_path, {"rank.sh": rank}) / "rank.sh",
        activate="~/env",
        env={"SECRET": "it's"},
        num_gpus=2,
        metric=r"(\d+) tok/s",
        metric_scope="device",
    )
    here, port, *lines = output(result).splitlines()
    expected = [f"rank {rank} {rank // 2} none it's yes eth0 {here.removeprefix('here ')}" for rank in range(4)]
    assert sorted(line for line in lines if line != "10 tok/s") == expected
    assert (port, result.throughput, result.devices) == ("port 9", 40, 4)
    second = next(node["id"] for node in result.nodes if node["name"] == "worker/1")
    assert (ec2.job_folder(second, result.job) / "checkpoints/rank-3").read_text() == "saved\n"
    assert (ec2.home(second) / ".ssh/config").read_text() == "Host *\n  Port 9\n"


@on_two_nodes
def test_open_mpis_own_messages_arrive_also_where_its_files_choose_the_interfaces(ec2, tmp_path):
    program = """import ctypes
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
mine, total = (ctypes.c_int * 1)(21), (ctypes.c_int * 1)()
mpi.MPI_Allreduce(mine, total, 1, mpi.ompi_mpi_int, mpi.ompi_mpi_op_sum, mpi.ompi_mpi_comm_world)
print(f"sum {total[0]}\\n", end="")
mpi.MPI_Finalize()"""
    command = f"""{MPIRUN} python sum.py
    mkdir ~/.openmpi; printf '%s\\n' btl=self,tcp btl_tcp_if_exclude=docker0 >~/.openmpi/mca-params.conf
    mpirun --oversubscribe -np 2 python sum.py"""
    result = launch(command, upload=write(tmp_path, {"sum.py": program}) / "sum.py")
    assert output(result).count("sum 42\n") == 4


@on_two_nodes
def test_a_retry_stops_the_ranks_and_their_key_opens_nothing(ec2, home):
    command = f"""key=$(ssh -TG {SECOND} | sed -n 's/^identityfile //p')
    if [ ! -f old-key ]; then
      (umask 077; cat $key >old-key)
      ssh {SECOND} 'setsid sleep 999 >/dev/null 2>&1 & echo $! >stray'
      exit 1
    fi
    port=$(ssh -TG {SECOND} | sed -n 's/^port //p')
    ssh -F none -i old-key -p $port -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=seen \\
      {SECOND} : || rm old-key
    ssh -o HostKeyAlias=impostor {SECOND} : || :
    ssh {SECOND} 'kill -0 $(cat stray)' || :
    pdsh -S -w $(cut -d ' ' -f 1 "$LAUNCHER_HOSTFILE" | paste -sd,) 'echo 5 tok/s from $NODE_RANK'"""
    result = launch(command, max_attempts=2, metric=r"(\d+) tok/s")
    for words in ("Permission denied", "Host key verification failed", "No such process", "from 0", "from 1"):
        assert words in output(result)
    assert (result.attempts, result.metric_scope) == (2, "ambiguous")
    assert (files_with_a_key(ec2, home), job_processes(result.job)) == ([], {})


@on_two_nodes
def test_cancel_stops_the_ranks_and_no_file_ever_has_the_key(ec2, home):
    process = start_cli(*FLAGS, f"--command={MPIRUN} sh -c 'echo up $NODE_RANK; exec sleep 999'")
    job = job_of(log_containing(home, "worker/0", "up 1"))
    assert "sleep" in [found.name() for found in job_processes(job)["worker/1"]]
    assert not files_with_a_key(ec2, home)
    assert cli("cancel", "default").returncode == 0
    finish(process)
    assert not job_processes(job)


@on_two_nodes
def test_without_a_launcher_the_other_node_is_in_use_until_the_command_ends(ec2, home, monkeypatch):
    monkeypatch.setenv("LAUNCHER_IDLE_MINUTES", "1.6")  # Below 100 s, the switch looks every second.
    rank = "setsid sleep 999 >/dev/null 2>&1 & until [ -e ~/go ]; do echo step; sleep 1; done"
    process = start_cli(*FLAGS, f"--command=ssh {SECOND} '{rank}'")
    job = job_of(log_containing(home, "worker/0", "step"))
    process.kill()
    finish(process)
    second = next(node.id for node in launcher.status()[0].nodes if node.name == "worker/1")
    (ec2.home(second) / f".launcher-node/v1/{second}/limits").write_text(f"{int(time.time())} 1 10 0\n")
    time.sleep(16)
    assert not ec2.instances("stopping", "stopped")
    (ec2.home(second) / "go").touch()
    eventually(lambda: not job_processes(job))
    eventually(lambda: ec2.instances("stopped"))
    assert cli("attach", "default").returncode == 0


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_node_without_an_ssh_server_says_so(ec2):
    if Path("/usr/sbin/sshd").exists():
        pytest.skip("this computer's own sshd cannot be hidden")
    with pytest.raises(launcher.JobFailed, match="Install openssh-client and openssh-server"):
        launch("true", activate="PATH=/usr/bin:/bin")
