import pytest

import launcher
from tests.helpers import eventually, job_processes, started
from tests.rigs.gpu_tools import install_tensorflow

BROKEN = "def unique(names):\n  return set(names.copy())\n"
ON_NODE = "git0/benchmarks/scripts/tf_cnn_benchmarks"


def test_every_node_is_patched_once(ec2, capsys):
    (ec2.program / "variable_mgr.py").write_text(BROKEN)
    result = launcher.launch()
    assert "on 2 nodes: patched variable_mgr.py (list.copy())" in capsys.readouterr().err
    for node in result.nodes:
        folder = ec2.home(node["id"]) / ON_NODE
        assert (folder / "variable_mgr.py").read_text() == BROKEN.replace(".copy()", "")
        assert (folder / "variable_mgr.py.orig").read_text() == BROKEN
    launcher.launch()
    assert "on 2 nodes: already compatible" in capsys.readouterr().err


def test_local_nodes_share_one_checkout(local):
    (local / "variable_mgr.py").write_text(BROKEN)
    launcher.launch(num_workers=3)
    assert sorted(path.name for path in local.glob("*variable_mgr*")) == ["variable_mgr.py", "variable_mgr.py.orig"]
    assert (local / "variable_mgr.py.orig").read_text() == BROKEN


def test_uploads(ec2, tmp_path):
    (tmp_path / "mine.py").write_text("MINE = xrange(2)\n")
    code = tmp_path / "my code"
    (code / "deep").mkdir(parents=True)
    (code / "deep/run.sh").write_bytes(b"\xff\0")
    (code / "deep/run.sh").chmod(0o755)
    mine = tmp_path / "mine.py"
    uploads = [f"{mine}:~/{ON_NODE}/variable_mgr.py", f"{mine}:new/", f"{mine}:git0", f"{code}:a $(dir) 'x'"]
    for node in launcher.launch(upload=uploads).nodes:
        home = ec2.home(node["id"])
        assert (home / ON_NODE / "variable_mgr.py").read_text() == "MINE = range(2)\n"
        assert (home / "new/mine.py").read_text() == (home / "git0/mine.py").read_text() == mine.read_text()
        assert (home / "a $(dir) 'x'/deep/run.sh").read_bytes() == b"\xff\0"
        assert (home / "a $(dir) 'x'/deep/run.sh").stat().st_mode & 0o100


@pytest.mark.parametrize(
    ("upload", "message"), [("nothing:there", "no file or folder"), ("README.md:", "LOCAL:REMOTE")]
)
def test_a_wrong_upload_costs_nothing(ec2, upload, message):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.launch(upload=upload)
    assert not ec2.calls("RunInstances")


def test_a_missing_checkout_names_the_ways_out(anywhere):
    with pytest.raises(launcher.JobFailed, match=r"(?s)no ~/nowhere/scripts.*--workload=cnn"):
        launcher.launch(benchmarks_dir="~/nowhere")


@pytest.mark.parametrize(
    ("settings", "evidence"),
    [
        ({"python": "python9"}, "python9"),
        ({"activate": "false"}, "activate"),
        ({"activate": "echo crashing >&2; kill -9 $$"}, "crashing"),
        ({"activate": "sleep 600", "start_timeout": 5}, "no answer within 5 s"),
    ],
)
def test_a_broken_environment_fails_at_once(anywhere, settings, evidence):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(**settings)
    failure = raised.value.result.failure
    assert (failure.kind, raised.value.result.attempts) == ("fatal_environment_error", 0)
    assert evidence in " ".join(failure.lines)
    eventually(lambda: not job_processes(raised.value.result.job))


def test_a_flood_on_standard_error_blocks_nothing(ec2):
    with pytest.raises(launcher.JobFailed, match="Could not activate"):
        launcher.launch(num_ps=0, activate="yes noise | head -c 5000000 >&2; false")


def test_environments_are_found_without_bashrc(ec2):
    (ec2.image / ".bashrc").write_text("echo Welcome; printf 'no newline'\n")
    for folder in ("anaconda3/bin", "anaconda3/envs/tf", "anaconda3/envs/py2", "venv/bin"):
        (ec2.image / folder).mkdir(parents=True)
    (ec2.image / "anaconda3/bin/activate").write_text('export ACTIVATED="conda $1"\n')
    (ec2.image / "venv/bin/activate").write_text("export ACTIVATED=venv\n")

    def activated(**settings):
        return started(launcher.launch(num_ps=0, **settings).tasks[0].log)["env"].get("ACTIVATED")

    assert activated() == "conda tf"
    assert activated(activate="py2") == activated(activate="source activate py2") == "conda py2"
    assert activated(activate="~/venv") == "venv"
    assert activated(python="python3") is None
    launcher.Cluster().exec("cp -r venv launcher-env")
    assert activated() == "venv"


@pytest.mark.slow
def test_a_tensorflow_that_would_measure_the_cpu_is_refused(ec2, monkeypatch):
    monkeypatch.delenv("LAUNCHER_DEVICE")
    with pytest.raises(launcher.JobFailed, match=r"(?s)sees 0 of the 4 GPUs.*CPU.*--device=cpu") as raised:
        launcher.launch(worker_type="g4dn.12xlarge")
    assert (raised.value.result.attempts, raised.value.result.gpus) == (0, 4)


def test_gpus_are_counted_hidden_from_the_ps_and_checked_once(ec2, monkeypatch, capsys):
    monkeypatch.delenv("LAUNCHER_DEVICE")
    install_tensorflow(ec2.image / "fake", 4)
    for _ in range(2):
        result = launcher.launch(num_workers=2, worker_type="g4dn.12xlarge", activate="export PYTHONPATH=~/fake")
    assert "2 workers + 1 ps, 8 GPUs in total" in capsys.readouterr().err
    worker, ps = started(result.tasks[0].log), started(result.tasks[2].log)
    assert (worker["flags"]["num_gpus"], worker["flags"]["device"]) == ("4", "gpu")
    assert (worker["env"].get("CUDA_VISIBLE_DEVICES"), ps["env"]["CUDA_VISIBLE_DEVICES"]) == ("0,1,2,3", "")
    imports = [ec2.home(node["id"]) / "imports" for node in result.nodes]
    assert [path.exists() and path.read_text() for path in imports] == ["x", "x", False]
