"""On a real cluster, with no more permissions than docs/kubernetes-role.yaml gives."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

import launcher
from launcher.providers.kubernetes import provider, shell
from launcher.providers.kubernetes.manifests import QUEUE
from tests.helpers import REPOSITORY, cli, eventually, finish, log_containing, make_checkout, start_cli
from tests.rigs.kubernetes import HOSTED, HOSTED_VOLUMES, ROLE
from tests.rigs.kubernetes_login import LAPSED, Plugin

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]
WITH_PYTHON = {"image": HOSTED, "volume": HOSTED_VOLUMES}
HOLDS_FIRST_ATTEMPT = 'echo began; case $LAUNCHER_TASK_TOKEN in */attempt-1/*) sleep 600;; esac; echo "rate 7"'


def everything(k8s):
    return k8s("get", "jobs,pods,services,networkpolicies", "--output=name").split()


def pods(k8s):
    return json.loads(k8s("get", "pods", "--output=json"))["items"]


def policies(k8s):
    return json.loads(k8s("get", "networkpolicies", "--output=json"))["items"]


def selected_by(k8s, peer):
    labels = ",".join(f"{key}={value}" for key, value in peer["podSelector"]["matchLabels"].items())
    return set(k8s("get", "pods", f"--selector={labels}", "--output=jsonpath={.items[*].metadata.name}").split())


def use_role_without_policies(k8s):
    role = yaml.safe_load(ROLE.read_text())
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["networkpolicies"]]
    k8s("apply", "--filename=-", stdin=json.dumps(role))
    eventually(lambda: k8s("auth", "can-i", "create", "networkpolicies", "--as=user", check=False).startswith("no"))


def pod_of(name):
    return next(node.id for node in launcher.status("default")[0].nodes if node.name == name)


def test_tensorflow_trains_on_two_workers_and_a_ps(k8s, telemetry):
    result = launcher.launch(workload="cnn", num_workers=2, num_batches=100, cpu="100m", **WITH_PYTHON)
    rates = [task.images_per_sec for task in result.tasks[:2]]
    assert result.images_per_sec == pytest.approx(sum(rates), rel=0.3)
    assert result.attempts == 1 and result.telemetry.keys() == {"worker/0", "worker/1", "ps/0"}
    for pod in pods(k8s):
        assert pod["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "100m"}}
    assert k8s("get", "services", "--output=jsonpath={.items[*].spec.clusterIP}") == "None"
    assert len(launcher.terminate(run="default")) == 3
    assert not everything(k8s) and not launcher.status(provider="kubernetes")


def test_four_copies_are_four_pods_timed_together(k8s, telemetry):
    result = launcher.launch(workload="cnn", copies=4, num_batches=200, down=True, **WITH_PYTHON)
    assert [task.node for task in result.tasks] == [f"copy/{index}" for index in range(4)]
    assert len({node["private_address"] for node in result.nodes}) == 4
    assert result.images_per_sec == pytest.approx(sum(result.copies["scores"]))
    assert result.copies["overlap_seconds"] > 0
    assert not everything(k8s)


def test_copies_share_virtual_gpus_and_each_names_the_one_it_got(k8s, tmp_path):
    make_checkout(tmp_path / "shared/benchmarks")
    (tmp_path / "shared/tensorflow/python/client").mkdir(parents=True)
    (tmp_path / "shared/tensorflow/__init__.py").touch()
    (tmp_path / "shared/tensorflow/python/client/device_lib.py").write_text(
        "import types\ndef list_local_devices(): return [types.SimpleNamespace(device_type='GPU')]"
    )
    (tmp_path / "shared/nvidia-smi").write_text(
        "#!/bin/sh\necho index, uuid, name, memory.total\necho 0, GPU-$((JOB_COMPLETION_INDEX / 3)), Tesla T4, 15360"
    )
    (tmp_path / "shared/nvidia-smi").chmod(0o755)
    done = cli(
        *("--copies=4", "--gpu_fraction=0.2", "--gpu_resource=k8s.amazonaws.com/vgpu", f"--image={HOSTED}"),
        *(f"--volume={volume}" for volume in [*HOSTED_VOLUMES, f"host:{tmp_path}/shared:/shared:ro"]),
        *("--benchmarks_dir=/shared/benchmarks", "--env=PYTHONPATH=/shared", "--env=PATH=/shared:/usr/bin"),
    )
    assert done.returncode == 0, done.stderr
    assert "402.00 for all 4 copies" in done.stdout and "did not all get the same GPU" in done.stdout
    assert done.stdout.count("100.50 on Tesla T4 (GPU-0)") == 3 and "100.50 on Tesla T4 (GPU-1)" in done.stdout
    for pod in pods(k8s):
        assert pod["spec"]["hostIPC"] and pod["spec"]["affinity"]["podAffinity"]
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"k8s.amazonaws.com/vgpu": "2"}


def test_a_checkout_is_uploaded_and_patched_in_a_pod(k8s, tmp_path):
    (make_checkout(tmp_path / "code") / "old.py").write_text("print(list(xrange(3)))\n")
    upload = f"{tmp_path}/code:~/git0/benchmarks"
    assert launcher.launch(upload=[upload], **WITH_PYTHON).images_per_sec == 100.5
    (output,) = cli("ssh", "default", "worker/0", "--", "python git0/benchmarks/scripts/*/old.py").stdout.splitlines()
    assert output == "[0, 1, 2]"


@pytest.mark.parametrize("has_python", [True, False])
def test_pods_pass_a_large_upload_on_if_they_have_python(k8s, tmp_path, capsys, has_python):
    (big := tmp_path / "big").write_bytes(os.urandom(33_000_000))
    sent = []
    write = shell._ExecStream.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shell._ExecStream, "write", lambda stream, data: (sent.append(len(data)), write(stream, data)))
        image = WITH_PYTHON if has_python else {}
        result = launcher.launch(upload=big, command="sha256sum big", num_workers=2, **image)
    assert {Path(task.log).read_text()[:64] for task in result.tasks} == {hashlib.sha256(big.read_bytes()).hexdigest()}
    assert round(sum(sent) / 33e6) == (1 if has_python else 2)
    assert ("sent separately" not in capsys.readouterr().err) == has_python


def test_a_deleted_pod_is_replaced_and_the_next_attempt_succeeds(k8s, home):
    job = launcher.Cluster(num_workers=2).start(command=HOLDS_FIRST_ATTEMPT, metric=r"rate (\d+)", down=True)
    log = log_containing(home, "worker/1", "began")
    k8s("delete", "pod", victim := pod_of("worker/1"), "--wait=false")
    result = job.wait()
    assert (result.attempts, result.images_per_sec) == (2, 7)
    assert [str(failure) for failure in result.retried] == ["The pod of worker/1 was deleted."]
    assert victim not in [node["id"] for node in result.nodes] and log.read_text() == "began\n"
    assert not everything(k8s)


def replace_pod(k8s, name):
    """Delete the node's pod, and return the name of the one that its Job starts in its place."""
    k8s("delete", "pod", old := pod_of(name))
    eventually(lambda: all(node.state == "running" for node in launcher.status("default")[0].nodes))
    assert pod_of(name) != old
    return pod_of(name)


def test_leaving_a_cluster_ends_the_replacement_of_a_pod_that_it_created_and_no_other(k8s):
    (earlier,) = launcher.launch(command="true").nodes
    with launcher.Cluster(command="true", num_workers=2):
        replace_pod(k8s, "worker/1")
    # A pod that has ended may be listed for a moment longer.
    live = [pod for pod in pods(k8s) if pod["status"]["phase"] not in ("Failed", "Succeeded")]
    assert [pod["metadata"]["name"] for pod in live] == [earlier["id"]]
    eventually(lambda: len(pods(k8s)) == 1)


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_rollback_ends_a_replacement_unless_another_launch_has_taken_it(k8s, monkeypatch, is_taken):
    def fail(shell):
        replacement = replace_pod(k8s, "worker/0")
        if is_taken:
            k8s("annotate", "pod", replacement, "launcher/job=20990101-000000-abcd")
        raise launcher.CloudError("No connection.")

    monkeypatch.setattr("launcher.providers.kubernetes.shell.PodShell.connect", fail)
    with pytest.raises(launcher.CloudError, match="No connection"):
        launcher.launch(command="true")
    assert len(pods(k8s)) == is_taken


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--num_gpus=3"], ["Unschedulable", "Insufficient nvidia.com/gpu", "--num_gpus"]),
        (["--node_selector=disk=fast"], ["Unschedulable", "Change --node_selector"]),
        (["--image=127.0.0.1:9/missing:1"], ["cannot pull its image 127.0.0.1:9/missing:1", "--pull_secret"]),
        (["--volume=secret:missing:/keys"], ['secret "missing" not found', "Change --volume"]),
        (["--volume=pvc:missing:/data"], ['persistentvolumeclaim "missing" not found', "Change --volume"]),
        (["--service_account=missing"], ["FailedCreate", "Change --service_account"]),
        (["--runtime_class=missing"], ['RuntimeClass "missing" not found', "Change --runtime_class"]),
        ([f"--image={HOSTED}"], ["failed (StartError)", "has `sh`"]),
        (["--namespace=default"], ["Permission denied", "create jobs", "kubernetes-role.yaml", "--namespace"]),
    ],
    ids=["gpus", "selector", "image", "volume", "claim", "account", "runtime", "shell", "permission"],
)
def test_pods_that_cannot_start_end_the_launch_with_the_cause(k8s, flags, words):
    began = time.monotonic()
    done = cli("--command=true", *flags)
    assert done.returncode == 3 and all(word in done.stderr for word in words), done.stderr
    assert time.monotonic() - began < 120 and not everything(k8s)


def test_a_quota_is_named_or_waited_for(k8s):
    k8s("create", "quota", "small", "--hard=pods=0")
    with pytest.raises(launcher.CloudError, match=r"(?s)exceeded quota: small.*--wait_for_capacity"):
        launcher.launch(command="true")
    process = start_cli("--command=true", "--wait_for_capacity=3", "--down")
    next(line for line in process.stderr if line.startswith("Waiting for room"))
    k8s("delete", "quota", "small")
    assert finish(process).returncode == 0


def create_runtime_class(k8s, name, handler):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": handler}
    k8s("apply", "--filename=-", stdin=json.dumps(runtime))


def test_a_runtime_that_the_machine_lacks_is_named(k8s):
    create_runtime_class(k8s, "absent", "nvidia")
    with pytest.raises(launcher.CloudError, match=r"(?s)no runtime for.*Change --runtime_class"):
        launcher.launch(command="true", runtime_class="absent")


def test_a_queued_job_is_awaited_and_never_resized(k8s, monkeypatch):
    monkeypatch.setitem(provider.JOB_RULES, "suspend", True)  # As Kueue's webhook does.
    create_runtime_class(k8s, "plain", "runc")
    settings = {"command": "true", "label": {QUEUE: "gpus", "team": "08"}, "runtime_class": "plain"}
    job = launcher.Cluster(num_workers=2, **settings).start()
    name = eventually(lambda: k8s("get", "jobs", f"--selector={QUEUE}=gpus", "--output=name")).strip()
    time.sleep(5)  # Longer than the wait for room.
    k8s("patch", name, "--patch", json.dumps({"spec": {"suspend": False}}))
    assert job.wait().status == "succeeded"
    assert [(pod["metadata"]["labels"]["team"], pod["spec"]["runtimeClassName"]) for pod in pods(k8s)] == [
        ("08", "plain")
    ] * 2
    with pytest.raises(launcher.SettingsError, match="cannot grow to 3 worker pods: Kueue"):
        launcher.launch(num_workers=3, **settings)
    plan = launcher.plan(**settings)
    with pytest.raises(launcher.CloudError, match="worker/1 cannot end before the rest"):
        plan.provider.release(plan.provider_plan.spare)
    assert k8s("get", name, "--output=jsonpath={.spec.parallelism}") == "2"
    assert len(launcher.terminate(run="default")) == 2 and not everything(k8s)


def test_a_job_outlives_a_lapsed_login(k8s, home, tmp_path):
    path, plugin = Path(os.environ["KUBECONFIG"]), Plugin(tmp_path)
    config = json.loads(path.read_text())
    token = config["users"][0]["user"]["token"]
    config["users"][0]["user"] = plugin.user
    path.write_text(json.dumps(config))
    plugin.give(0, token=token)  # It has always expired, so each request runs the plug-in.
    command = "--command=echo began; until [ -f go ]; do sleep 0.2; done; echo weights >model"
    process = start_cli(command, "--download=model", "--down")
    log_containing(home, "worker/0", "began")
    plugin.lapse()
    k8s("exec", pods(k8s)[0]["metadata"]["name"], "--", "sh", "-c", "cd && touch go")
    next(line for line in process.stderr if LAPSED in line)
    runs = plugin.runs
    plugin.give(3600, token="revoked")
    eventually(lambda: plugin.runs > runs)
    plugin.give(3600, token=token)
    done = finish(process)
    assert done.returncode == 0 and not everything(k8s), done.stderr
    assert [path.read_text() for path in home.glob("runs/*/*/downloads/worker/0/model")] == ["weights\n"]


def test_a_task_that_is_oomkilled_names_the_setting(k8s):
    with pytest.raises(launcher.CloudError, match=r"worker/0 was OOMKilled.*--memory") as raised:
        launcher.launch(command="echo began; tail /dev/zero", memory="64Mi")
    assert (raised.value.result.failure.kind, raised.value.result.attempts) == ("oom", 1)
    assert not everything(k8s)


def test_an_evicted_pod_ends_the_job(k8s, home):
    process = start_cli("--num_workers=2", f"--command={HOLDS_FIRST_ATTEMPT}")
    log_containing(home, "worker/1", "began")
    namespace, name = pods(k8s)[0]["metadata"]["namespace"], pod_of("worker/1")
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    k8s("create", f"--raw=/api/v1/namespaces/{namespace}/pods/{name}/eviction", "--filename=-", stdin=eviction)
    done = finish(process)
    assert done.returncode == 3 and "worker/1 was evicted" in done.stderr and "--node_selector" in done.stderr
    assert not everything(k8s)


def test_another_computer_attaches_after_the_launcher_is_killed(k8s, home, tmp_path, monkeypatch):
    process = start_cli("--command=echo began; until [ -f go ]; do sleep 0.2; done; echo rate 7", r"--metric=rate (\d)")
    log_containing(home, "worker/0", "began")
    process.send_signal(signal.SIGKILL)
    finish(process)
    monkeypatch.setenv("LAUNCHER_HOME", str(tmp_path / "elsewhere"))
    assert "launched from another computer" in cli("status").stdout
    job = launcher.attach("default")
    assert cli("ssh", "default", "worker/0", "--", "cat >go; exit 5").returncode == 5
    assert job.wait().images_per_sec == 7
    assert list(job.logs()) == ["began", "rate 7"]


def test_pods_end_when_idle_and_leave_their_output(k8s):
    settings = {"command": "echo the only copy", "idle_minutes": 0.15}
    launcher.launch(**settings)
    eventually(lambda: pods(k8s)[0]["status"]["phase"] == "Succeeded")
    assert "the only copy" in k8s("logs", pods(k8s)[0]["metadata"]["name"])
    (status,) = launcher.status("default")
    assert not status.nodes and len(status.leftovers) == 2
    assert launcher.launch(command="true", down=True).status == "succeeded"
    assert not everything(k8s)


def test_a_run_grows_keeps_its_pods_and_refuses_another_shape(k8s):
    first = launcher.launch(command="true", gpu_resource="amd.com/gpu", run="A_long.name-", owner="Zoë K")
    with pytest.raises(launcher.SettingsError, match=r"gpu_resource is amd\.com/gpu, not None"):
        launcher.launch(command="true", run="A_long.name-", owner="Zoë K")
    with pytest.raises(launcher.CloudError, match=r"worker/1 is Unschedulable.*amd\.com/gpu"):
        launcher.launch(command="true", gpu_resource="amd.com/gpu", run="A_long.name-", owner="Zoë K", num_workers=2)
    assert [node.id for node in launcher.status("A_long.name-")[0].nodes] == [first.nodes[0]["id"]]
    assert not launcher.terminate(run="A_long.name-", owner="someone else")
    assert len(launcher.terminate(run="A_long.name-")) == 1


def test_a_policy_admits_only_the_runs_own_pods_and_goes_with_them(k8s):
    launcher.launch(command="true", run="other")
    for _ in range(2):
        result = launcher.launch(command="true", num_workers=2, num_ps=1)
    (policy,) = (found["spec"] for found in policies(k8s) if found["metadata"]["name"].startswith("default-"))
    (rule,) = policy["ingress"]
    (peer,) = rule["from"]
    assert selected_by(k8s, policy) == selected_by(k8s, peer) == {node["id"] for node in result.nodes}
    assert (policy["policyTypes"], list(peer)) == (["Ingress"], ["podSelector"])
    use_role_without_policies(k8s)
    assert len(launcher.terminate(run="default")) == 3
    eventually(lambda: [found["metadata"]["annotations"]["launcher/run"] for found in policies(k8s)] == ["other"])


def test_a_role_that_cannot_make_a_policy_is_refused_and_its_pods_get_one_later(k8s):
    use_role_without_policies(k8s)
    for command in ("plan", "launch"):
        done = cli(command, "--command=true")
        assert done.returncode == 3 and not everything(k8s)
        assert all(text in done.stderr for text in ("create networkpolicies", "role.yaml", "--allow_open_ports"))
    done = cli("--command=true", "--allow_open_ports")
    assert done.returncode == 0 and "any pod may reach the tasks" in done.stderr and not policies(k8s)
    pod = pod_of("worker/0")
    k8s("apply", f"--filename={ROLE}")
    eventually(lambda: k8s("auth", "can-i", "create", "networkpolicies", "--as=user", check=False).startswith("yes"))
    launcher.launch(command="true")
    assert [selected_by(k8s, policy["spec"]) for policy in policies(k8s)] == [{pod}]


def test_a_sweep_shrinks_its_pods_and_leaves_none(k8s):
    command = "echo rate $WORLD_SIZE on $(hostname)"
    results = launcher.sweep({"matrix": {"num_workers": [1, 3]}}, command=command, metric=r"rate (\d)")
    assert [result.images_per_sec for result in results] == [3, 1]
    assert results[0].nodes[0]["id"] == results[1].nodes[0]["id"]
    assert not everything(k8s)


def create_storage(k8s, kind, name, **spec):
    spec |= {"accessModes": ["ReadWriteMany"], "storageClassName": name}
    item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
    k8s("apply", "-f", "-", stdin=json.dumps(item))


def create_claim(k8s, name):
    create_storage(k8s, "PersistentVolumeClaim", name, resources={"requests": {"storage": "1Gi"}})


def create_volume(k8s, name, folder):
    create_storage(k8s, "PersistentVolume", name, capacity={"storage": "1Gi"}, hostPath={"path": str(folder)})


def test_a_claim_that_is_not_yet_bound_is_waited_for(k8s, tmp_path):
    name = f"late-{os.getpid()}"
    create_claim(k8s, name)
    process = start_cli(f"--volume=pvc:{name}:/data", "--command=echo made >/data/file", "--down")
    unsaid = {f"{name}: ProvisioningFailed: storageclass", f"kubectl describe pvc {name}"}
    while unsaid:
        line = next(process.stderr)
        unsaid = {text for text in unsaid if text not in line}
    create_volume(k8s, name, tmp_path)
    assert finish(process).returncode == 0 and (tmp_path / "file").read_text() == "made\n"


def test_checkpoints_stay_on_a_claim_and_are_resumed_from_there(k8s, tmp_path):
    share, name = tmp_path / "share", f"share-{os.getpid()}"
    share.mkdir()
    create_volume(k8s, name, share)
    create_claim(k8s, name)
    settings = {"volume": f"pvc:{name}:/data", "num_workers": 2}
    saves = 'cd "$LAUNCHER_CHECKPOINT_DIR"; mkdir $RANK; echo one >$RANK/shard; ln -s "$PWD/$RANK" latest-$RANK'
    first = launcher.launch(**settings, output="/data/out", command=saves)
    goes_on = 'echo two >>"$LAUNCHER_CHECKPOINT_DIR/latest-$RANK/shard"'
    second = launcher.launch(**settings, resume=first.job, command=goes_on, down=True)
    folders = [share / "out/default" / result.job for result in (first, second)]
    assert [(folder / "checkpoints/1/shard").read_text() for folder in folders] == ["one\n", "one\ntwo\n"]
    assert json.loads((folders[1] / "result.json").read_text())["status"] == "succeeded"


def test_it_runs_inside_the_cluster(k8s):
    volumes = [*HOSTED_VOLUMES, f"host:{REPOSITORY}:{REPOSITORY}:ro"]
    paths = sorted({volume.split(":")[1] for volume in volumes})
    container = {
        "name": "launcher",
        "image": HOSTED,
        "command": [
            sys.executable,
            "-m",
            "launcher",
            "--provider=kubernetes",
            "--command=echo inner $NNODES",
            "--down",
        ],
        "env": [{"name": name, "value": os.environ[name]} for name in ("LAUNCHER_IMAGE", "PYTHONPATH")]
        + [{"name": "HOME", "value": "/tmp"}],
        "volumeMounts": [{"name": f"v{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(paths)],
    }
    spec = {
        "serviceAccountName": "launcher",
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(paths)],
    }
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "outer"}, "spec": spec}
    k8s("create", "--filename=-", stdin=json.dumps(pod))
    eventually(lambda: k8s("get", "pod/outer", "-o=jsonpath={.status.phase}") in ("Succeeded", "Failed"), 200)
    assert "inner 1" in (log := k8s("logs", "outer")) and "succeeded" in log, log
    assert everything(k8s) == ["pod/outer"]


def test_a_shell_opens_on_a_terminal(k8s):
    launcher.Cluster(command="true").up()
    ours, theirs = os.openpty()
    process = subprocess.Popen([sys.executable, "-m", "launcher", "ssh", "default"], stdin=theirs, stdout=theirs)
    os.close(theirs)
    os.read(ours, 1)
    os.write(ours, b"[ -t 0 ] && exit 7\n")
    assert process.wait(60) == 7
    os.close(ours)
