"""Jobs in an image, with real Docker and podman on the simulated EC2."""

import base64
import shutil
import subprocess
import sys
import time

import psutil
import pytest

import launcher
from launcher.errors import JobFailed
from tests.helpers import (
    cli,
    eventually,
    finish,
    job_of,
    job_processes,
    kill_at_once,
    log_containing,
    output,
    start_cli,
    write,
)
from tests.rigs import engines, triton
from tests.rigs.engines import container_processes, install_engine
from tests.rigs.hosts import UBUNTU_UID
from tests.rigs.workstations import start_workstations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.namespaces,
    pytest.mark.skipif(not engines.IS_INSTALLED, reason="scripts/test --all installs Docker and podman, as root"),
]
both_engines = pytest.mark.parametrize("engine", ["podman", "docker"])
SECRET = "s3cr3t 'value'\nin two lines"
LENT = [f"host:{folder}:{folder}:ro" for folder in dict.fromkeys(["/usr", sys.prefix, sys.base_prefix])]
"""Volumes that give an image this computer's programs and Python."""


@pytest.fixture
def registry(ec2, tmp_path):
    (tmp_path / "registry").mkdir()
    with engines.serving_registry(tmp_path / "registry") as served:
        yield served


def abandon(home, *flags, until, workers=1):
    """Kill a launcher once its workers have printed the text. Return the job's name."""
    with start_cli(*flags) as process:
        try:
            logs = [log_containing(home, f"worker/{rank}", until) for rank in range(workers)]
        finally:
            process.kill()
    return job_of(logs[0])


def command_lines(job):
    """Return the processes whose command line names the job, each with that line."""
    lines = ((process, " ".join(process.info["cmdline"] or [])) for process in psutil.process_iter(["cmdline"]))
    return [(process, line) for process, line in lines if job in line]


def files_with(text, folder):
    return subprocess.run(["grep", "-rlF", "--devices=skip", text, folder], capture_output=True).stdout


def left_on(cluster, engine):
    """Return the containers of the cluster's nodes, in any state."""
    return "".join(done.output for done in cluster.exec(f"{engine} ps --all --quiet 2>/dev/null"))


@both_engines
def test_two_nodes_work_in_the_image_with_the_setup_uploads_secrets_and_checkpoints(ec2, registry, tmp_path, engine):
    install_engine(ec2.image, engine)
    image = registry.publish("train", "1", {"root/model": "of the image\n"}, Entrypoint=["false"], User="1234")
    command = """
        cat /root/model /usr/local/installed code.txt
        echo "on $GLOO_SOCKET_IFNAME with $NVIDIA_VISIBLE_DEVICES as $(id -un)"
        printf %s "$TOKEN" | md5sum
        [ -c /dev/infiniband/uverbs0 ]
        [ "$(df -k /dev/shm | awk 'NR == 2 { print $2 }')" -gt 500000 ]
        # The listener must not hang up before it has been greeted.
        if [ "$NODE_RANK" = 0 ]; then nc -l -p "$MASTER_PORT" -e sh -c 'head -n 1 >/tmp/heard' && cat /tmp/heard; else
            until echo greeting | nc "$MASTER_ADDR" "$MASTER_PORT"; do sleep 0.2; done; fi
        mkdir -p "$LAUNCHER_CHECKPOINT_DIR" && umask 077 && echo weights >"$LAUNCHER_CHECKPOINT_DIR/rank-$NODE_RANK"
    """
    cluster = launcher.Cluster(
        num_workers=2,
        image=image,
        upload=[str(write(tmp_path, {"code.txt": "uploaded\n"}) / "code.txt")],
        setup='echo "set up as rank $NODE_RANK" >/usr/local/installed; echo once >>setups; [ "$TOKEN" ]',
        env={"TOKEN": SECRET},
        output=str(tmp_path / "out"),
    )
    result = cluster.start(command=command).wait()
    checksum = subprocess.check_output(["md5sum"], input=SECRET, text=True)
    user = "root" if engine == "podman" else f"launcher-{UBUNTU_UID}"
    for rank in (0, 1):
        expected = f"of the image\nset up as rank {rank}\nuploaded\non eth0 with void as {user}\n{checksum}"
        assert expected in output(result, rank)
    assert "greeting" in output(result)
    assert {path.name for path in (tmp_path / "out").glob("*/*/checkpoints/*")} == {"rank-0", "rank-1"}

    again = cluster.start(command="cat /usr/local/installed setups").wait()
    assert output(again) == "set up as rank 0\nonce\n"
    assert left_on(cluster, engine) == ""
    for disk in (ec2.home(node).parent for node in ec2.ids("worker")):
        made = [path for folder in ("launcher-work", ".launcher-node") for path in (disk / "home" / folder).rglob("*")]
        assert {path.lstat().st_uid for path in made} == {UBUNTU_UID}
        assert not files_with("s3cr3t", disk)


def test_all_that_a_setup_makes_in_the_home_is_the_users_and_nothing_else(ec2, registry):
    install_engine(ec2.image, "docker")
    with (ec2.image / "boot.sh").open("a") as boot:
        boot.write("touch /home/ubuntu/roots\n")
    setup = "mkdir ~/made; cd ~/made; touch new 'two\nlines' && touch -t 200001010000 unpacked && ln -s ~/roots link"

    launcher.launch(image=registry.publish("train", "1"), setup=setup, command="true")

    home = ec2.home(*ec2.ids("worker"))
    owners = {path.name: path.lstat().st_uid for path in [home / "roots", home / "made", *home.glob("made/*")]}
    assert owners == {"roots": 0, **dict.fromkeys(["made", "new", "two\nlines", "unpacked", "link"], UBUNTU_UID)}


@both_engines
def test_a_container_outlives_its_launcher_but_not_its_task_or_a_cancel(ec2, registry, home, engine):
    install_engine(ec2.image, engine)
    command = """
        mkdir -p "$LAUNCHER_CHECKPOINT_DIR" && echo step >>"$LAUNCHER_CHECKPOINT_DIR/state"
        trap 'echo saving; sleep 1 || :; echo saved' TERM
        echo "waiting after $(grep -c step "$LAUNCHER_CHECKPOINT_DIR/state")"
        while :; do sleep 0.1 || :; done
    """
    job = abandon(home, f"--image={registry.publish('train', '1')}", f"--command={command}", until="waiting after 1")
    assert len(container_processes(job)) == 1

    kill_at_once([process for process, words in command_lines(job) if words.endswith("/worker/0/command")])
    eventually(lambda: not container_processes(job))

    attached = start_cli("attach", "default")
    log = log_containing(home, "worker/0", "waiting after 2", attempt=2)
    cli("cancel", "default")
    assert "cancelled" in finish(attached).stderr
    assert (container_processes(job), job_processes(job), left_on(launcher.Cluster(), engine)) == ([], {}, "")
    assert [word for word in log.read_text().split() if word.startswith("sav")] == ["saving", "saved"]


def test_without_a_launcher_a_container_ends_with_its_keeper_and_counts_only_while_it_works(ec2, registry, home):
    install_engine(ec2.image, "docker")
    works = "while sleep 1; do dd if=/dev/zero of=data bs=1M count=2 2>/dev/null; done"
    command = f"trap '' TERM; echo began; [ $NODE_RANK = 1 ] || sleep 9999; {works}"
    flags = [f"--image={registry.publish('train', '1')}", "--num_workers=2", "--idle_minutes=1.6", "--env=KEY=s3cr3t"]
    job = abandon(home, *flags, f"--command={command}", until="began", workers=2)
    idle, busy = (node.id for node in sorted(launcher.status()[0].nodes, key=lambda node: node.name))
    assert not any("s3cr3t" in line for _, line in command_lines(job))
    for node in (idle, busy):
        assert not files_with("s3cr3t", ec2.home(node).parent)
        (ec2.home(node) / f".launcher-node/v1/{node}/limits").write_text(f"{int(time.time())} 1 6 0\n")
    eventually(lambda: ec2.instances("stopped"))
    time.sleep(3)
    assert [instance["InstanceId"] for instance in ec2.instances("stopping", "stopped")] == [idle]

    (ec2.home(busy) / f".launcher-node/v1/{busy}/limits").write_text(f"{int(time.time())} 1 0 0\n")
    (first,) = container_processes(job)
    kill_at_once(set(job_processes(job)["worker/1"]) - {first, *first.children(True)})
    eventually(lambda: not container_processes(job))
    assert ec2.instances("running")


@pytest.mark.skipif(not shutil.which("mpirun"), reason="scripts/test --all installs Open MPI")
@both_engines
def test_open_mpi_starts_ranks_in_the_other_nodes_container(ec2, registry, engine):
    install_engine(ec2.image, engine)
    files = {"etc/passwd": "root:x:0:0::/root:/bin/sh\nsshd:x:74:74::/run/sshd:/bin/false\n", "marker": "in the image"}
    rank = """sh -c 'echo "rank $OMPI_COMM_WORLD_RANK of node $NODE_RANK $(cat /marker)"'"""
    result = launcher.launch(
        image=registry.publish("mpi", "1", files, Env=["PATH=/run/host/bin:/usr/bin:/bin"]),
        volume=[*LENT, *(f"host:{path}:{path}:ro" for path in ("/etc/alternatives", "/etc/openmpi", "/run/host/bin"))],
        num_workers=2,
        run_on="first",
        command=f'mpirun --hostfile "$LAUNCHER_HOSTFILE" --bind-to none {rank}',
        max_attempts=1,
    )
    assert all(f"rank {rank} of node {rank} in the image" in output(result) for rank in (0, 1))
    assert not container_processes(result.job)


def test_a_benchmark_is_probed_patched_and_run_in_the_image(ec2, registry):
    install_engine(ec2.image, "docker")
    checkout = ec2.image / "git0"
    files = {f"root/{path.relative_to(ec2.image)}": path.read_text() for path in checkout.rglob("*.py")}
    shutil.rmtree(checkout)
    image = registry.publish("benchmark", "1", files, Env=[f"PATH={sys.prefix}/bin:/usr/bin:/bin"])
    result = launcher.launch(image=image, volume=LENT, workload="tf_cnn_benchmarks", num_ps=1, num_batches=20)
    assert result.images_per_sec > 0 and not container_processes(result.job)


@pytest.mark.skipif(not triton.IS_INSTALLED, reason="scripts/test --all installs Triton")
@pytest.mark.parametrize("provider", ["ec2", "local"])
def test_infer_serves_from_the_image_on_loopback(ec2, registry, tmp_path, monkeypatch, provider):
    triton.add_model(tmp_path / "models", "single")
    server = f'#!/bin/sh\necho "token ${{#TOKEN}}"; touch "${{1#*=}}/new"; exec {triton.COMMAND} "$@"'
    files, path = {"opt/tritonserver": server}, "PATH=/opt:/usr/bin:/bin"
    settings = {"model_repository": tmp_path / "models", "device": "cpu", "env": {"TOKEN": "hunter2"}, "num_batches": 2}
    if provider == "ec2":
        install_engine(ec2.image, "docker")
        result = launcher.infer(image=registry.publish("triton", "7", files, Env=[path]), volume=LENT, **settings)
    else:
        with engines.podman_on_this_computer([volume.removeprefix("host:") for volume in LENT]) as variables:
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            words = ["podman", "import", f"--change=ENV {path}", "-", "triton:7"]
            subprocess.run(words, input=engines.busybox_with(files), check=True)
            result = launcher.infer(provider="local", image="triton:7", down=True, **settings)
            assert subprocess.getoutput("podman images --format {{.Repository}}") == "localhost/triton"
        assert "Read-only file system" in output(result, 1)
    assert [(row["model"], row["revision"]) for row in launcher.report(result).rows] == [("single", "7")]
    assert "token 7" in output(result, 1) and "Started HTTPService at 127.0.0.1:" in output(result, 1)
    assert not container_processes(result.job)


@both_engines
def test_ecr_is_logged_in_to_with_a_token_that_does_not_stay(ec2, registry, engine):
    install_engine(ec2.image, engine)
    registry.publish("private", "1")
    engines.add_to_ecr(ec2, "private", "1")
    result = launcher.launch(image=f"{engines.ECR}/private:1", command='echo "${LAUNCHER_REGISTRY_TOKEN:-no token}"')
    assert output(result) == "no token\n"
    (node,) = ec2.ids("worker")
    stored = base64.b64encode(f"AWS:{engines.ECR_PASSWORD}".encode()).decode()
    assert not any(files_with(text, ec2.home(node).parent) for text in (engines.ECR_PASSWORD, stored))


def test_a_tag_that_has_moved_is_pulled_again_and_reported_apart(ec2, registry):
    install_engine(ec2.image, "docker")
    results = []
    for version in ("old", "new"):
        image = registry.publish("train", "latest", {"version": version})
        results.append(launcher.launch(image=image, command="cat /version; echo ' 5 a second'", metric=r"(\d+) a"))
    assert [output(result).split()[0] for result in results] == ["old", "new"]
    assert len({row["image"] for row in launcher.report(*results).rows}) == 2


def test_a_wrong_image_and_missing_gpus_are_named(ec2, registry):
    install_engine(ec2.image, "docker")
    for settings, message in [
        ({"image": f"{engines.REGISTRY}/absent:1"}, "Could not pull .*/absent:1"),
        ({"image": registry.publish("distroless", "1", {"bin/sh": None})}, "does not start. It needs sh"),
        ({"image": registry.publish("train", "1"), "device": "gpu"}, "cannot use the GPUs. Install NVIDIA's"),
    ]:
        with pytest.raises(JobFailed, match=message) as raised:
            launcher.launch(command="true", **settings)
        assert (raised.value.failure.kind, raised.value.result.retried) == ("setup_failed", [])


def test_a_host_runs_an_image_of_its_own_and_keeps_only_that(ec2, registry, monkeypatch):
    install_engine(ec2.image, "docker")
    (host,) = start_workstations(ec2, monkeypatch, 1)
    cluster = launcher.Cluster(hosts=[str(host)], command="cat /marker").up()
    image = registry.publish("train", "1", {"marker": "built here\n"})
    cluster.exec(f"docker export $(docker create {image} sh) | docker import - own && docker container prune --force")
    assert output(cluster.start(image="own").wait()) == "built here\n"
    launcher.terminate(run="default", hosts=[str(host)])
    listed = launcher.Cluster(hosts=[str(host)], command="true").up().exec("docker images --format {{.Repository}}")
    assert sorted(listed[0].output.split()) == [f"{engines.REGISTRY}/train", "own"]
