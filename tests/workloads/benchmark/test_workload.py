import pytest

from launcher import JobFailed, SettingsError
from launcher.payload.cnn.flags import build_parser, parse_flags, user_parser
from launcher.planning.load import load_settings, schema
from launcher.workloads.base import NodeFacts, Placement
from launcher.workloads.benchmark.workload import CLUSTER_FLAGS
from launcher.workloads.registry import create_workload


def workload(gpus=0, **keywords):
    settings = load_settings(keywords)
    chosen = create_workload(settings, gpus)
    chosen.check()
    return chosen


def tasks(versions=None, facts=None, **keywords):
    chosen = workload(**keywords)
    placements = [
        Placement(
            slot=slot,
            port=7000 + number,
            node=NodeFacts(
                address=slot.node.replace("/", ""),
                home="/home/me",
                folder="/job",
                python="/bin/py",
                versions={"python": "3.11.2", **(versions or {})},
                **(facts or {}),
            ),
        )
        for number, slot in enumerate(chosen.slots)
    ]
    return {task.name: task for task in chosen.tasks(placements)}


def flags(task):
    return dict(word[2:].partition("=")[::2] for word in task.argv[3:])


def test_the_headline_cluster_on_gpus():
    found = tasks(gpus=8, num_workers=8, num_ps=4)
    worker, ps = found["worker/3"], found["ps/1"]
    assert worker.argv[:3] == (
        "/bin/py",
        "-u",
        "/home/me/git0/benchmarks/scripts/tf_cnn_benchmarks/tf_cnn_benchmarks.py",
    )
    assert flags(worker) == {
        "model": "resnet50",
        "batch_size": "64",
        "num_batches": "1000",
        "num_warmup_batches": "10",
        "device": "gpu",
        "num_gpus": "8",
        "variable_update": "distributed_replicated",
        "optimizer": "sgd",
        "distortions": "False",
        "job_name": "worker",
        "task_index": "3",
        "worker_hosts": ",".join(f"worker{index}:{7000 + index}" for index in range(8)),
        "ps_hosts": "ps0:7008,ps1:7009,ps2:7010,ps3:7011",
    }
    assert (worker.kind, worker.after, worker.env) == ("main", ("ps/0", "ps/1", "ps/2", "ps/3"), {})
    assert (ps.kind, ps.port, ps.env) == ("service", 7009, {"CUDA_VISIBLE_DEVICES": ""})
    assert flags(ps) == {**flags(worker), "job_name": "ps", "task_index": "1"}


@pytest.mark.parametrize("keywords", [{"gpus": 0}, {"gpus": 4, "device": "cpu"}])
def test_cpu_workers_get_the_cpu_flags(keywords):
    worker = tasks(**keywords)["worker/0"]
    cpu = {"device": "cpu", "data_format": "NHWC", "local_parameter_device": "cpu", "num_gpus": "1", "model": "lenet"}
    assert cpu.items() <= flags(worker).items()
    assert worker.env["CUDA_VISIBLE_DEVICES"] == ""


def test_distributed_all_reduce_has_a_controller_and_no_ps():
    found = tasks(gpus=1, num_workers=2, variable_update="distributed_all_reduce")
    controller = found["controller/0"]
    assert list(found) == ["controller/0", "worker/0", "worker/1"]
    assert (controller.kind, controller.node, controller.after) == ("main", "worker/0", ("worker/0", "worker/1"))
    assert found["worker/1"].kind == "service"
    for task in found.values():
        assert {"controller_host": "worker0:7000", "all_reduce_spec": "pscpu"}.items() <= flags(task).items()
        assert "ps_hosts" not in flags(task)


def test_collective_all_reduce_has_workers_alone():
    found = tasks(num_workers=2, variable_update="collective_all_reduce")
    assert [(task.kind, task.port, task.after) for task in found.values()] == [
        ("main", 7000, ()),
        ("main", None, ("worker/0",)),
    ]
    assert flags(found["worker/1"])["all_reduce_spec"] == "collective"


@pytest.mark.parametrize(
    "keywords", [{"num_ps": 0}, {"variable_update": "replicated"}, {"variable_update": "independent"}]
)
def test_a_single_node_has_no_cluster_spec(keywords):
    (task,) = tasks(**keywords).values()
    assert flags(task).keys().isdisjoint({"job_name", "worker_hosts", "ps_hosts"})


def test_asynchronous_training_uses_the_mode_that_has_it():
    worker = tasks(num_workers=2, workload_args="--cross_replica_sync=False")["worker/0"]
    assert {"variable_update": "parameter_server", "cross_replica_sync": "False"}.items() <= flags(worker).items()


def test_optional_settings_become_flags():
    worker = tasks(precision="fp16", xla=True, data_dir="~/data", workload_args="--num_epochs=1")["worker/0"]
    assert {"use_fp16": "True", "xla": "True", "data_dir": "/home/me/data"}.items() <= flags(worker).items()
    assert "num_batches" not in flags(worker)


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({"keras": "3.16.0", "tf_keras": "2.22.0"}, "1"),
        ({"keras": "3.16.0"}, None),
        ({"keras": "2.15.0", "tf_keras": "2.15.0"}, None),
        ({}, None),
    ],
)
def test_the_keras_variable_is_set_only_where_it_helps(versions, expected):
    assert tasks(versions)["worker/0"].env.get("TF_USE_LEGACY_KERAS") == expected


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_workers": 2, "num_ps": 0}, "needs a parameter server"),
        ({"num_ps": 0, "variable_update": "distributed_replicated"}, "needs a parameter server"),
        ({"num_ps": 1, "variable_update": "collective_all_reduce"}, "has no parameter servers"),
        ({"num_workers": 2, "variable_update": "replicated"}, "runs on one node"),
        (
            {"variable_update": "distributed_replicated", "workload_args": "--nocross_replica_sync"},
            "always synchronous",
        ),
        ({"gpus": 1, "num_gpus": 8}, "needs 8 GPUs for each worker, but there are 1"),
        ({"device": "gpu"}, "--device=cpu"),
        ({"workload_args": "--ps_hosts=a:1"}, "sets --ps_hosts itself"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keywords, message):
    with pytest.raises(SettingsError, match=message):
        workload(**keywords)


def test_cnn_names_an_environment_that_is_too_old():
    with pytest.raises(JobFailed, match=r"is Python 2\.7\.14"):
        tasks({"python": "2.7.14"}, workload="cnn")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": "rmsprop", "data_name": "coco"}, "does not support optimizer=rmsprop, data_name=coco"),
        ({"variable_update": "independent"}, "does not support variable_update=independent"),
        ({"variable_update": "distributed_all_reduce"}, "does not support variable_update=distributed_all_reduce"),
        ({"benchmarks_dir": "/x"}, "does not support benchmarks_dir=/x"),
        ({"distortions": True}, "distortions needs --data_dir"),
        ({"forward_only": True, "optimizer": "adam"}, "Leave out --optimizer=adam"),
        ({"num_ps": 0, "workload_args": "--nocross_replica_sync"}, "needs a parameter server"),
        ({"model": "net.py"}, "model=net.py must have the form FILE.py:FUNCTION"),
        ({"model": "net.py:"}, "must have the form"),
        ({"model": "net:build"}, "must have the form"),
        ({"workload_args": "--weight_decay=0.1 --num_epochs 2"}, "does not support --weight_decay=0.1 --num_epochs 2"),
        ({"workload_args": "--display=1"}, "does not support --display=1"),
        ({"workload_args": "--cross_replica_sync false"}, "does not support false"),
        ({"workload_args": "--cross_replica_sync=yes"}, "--cross_replica_sync: invalid boolean value: 'yes'"),
        ({"workload_args": "--display_every 0"}, "--display_every: must be at least 1, not 0"),
        ({"workload_args": "--train_dir"}, "--train_dir: expected one argument"),
    ],
)
def test_cnn_refuses_before_any_node_is_started(keywords, message):
    with pytest.raises(SettingsError, match=message):
        workload(workload="cnn", **keywords)


def test_the_launcher_knows_exactly_the_flags_of_the_cnn_program():
    set_for_it = {*schema(), *CLUSTER_FLAGS, "rendezvous", "copy_index", "gpu_memory_frac_for_testing"}
    assert vars(build_parser().parse_args([])).keys() - set_for_it == vars(user_parser().parse_args([])).keys()


def test_cnn_settings_reach_the_program(tmp_path):
    (tmp_path / "net.py").write_text("def build(): ...")
    settings = {"precision": "bf16", "xla": True, "optimizer": "adam", "distortions": True}
    facts = {"staged_data": "/share", "has_output": True}
    task = tasks(facts=facts, model=f"{tmp_path}/net.py:build", run="r", data_dir="s3://b/data", **settings)["worker/0"]
    expected = {
        "model": ".launcher-model/r/net.py:build",
        "data_dir": "/share",
        "train_dir": "/job/checkpoints",
        "keras_weights_file": "/job/checkpoints/model.weights.h5",
        "save_model_secs": 60,
    }
    assert {**settings, **expected}.items() <= vars(parse_flags(task.argv[3:])).items()


def test_cnn_without_training_has_no_checkpoints_and_no_ps_traffic():
    assert parse_flags(tasks(workload="cnn", forward_only=True)["worker/0"].argv[3:]).train_dir is None
    assert [bool(workload(workload="cnn", forward_only=flag).slots[-1].traffic) for flag in (False, True)] == [1, 0]


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "cannot read"), ("def build(:", "is not valid Python"), ("def make(): build = 1", "no function build")],
)
def test_a_model_file_is_checked_and_uploaded(tmp_path, source, message):
    if source:
        (tmp_path / "net.py").write_text(source)
    with pytest.raises(SettingsError, match=f"^model={tmp_path}/net.py:build: .*{message}"):
        workload(model=f"{tmp_path}/net.py:build")
    (tmp_path / "net.py").write_text("from elsewhere import build")
    chosen = workload(model=f"{tmp_path}/net.py:build", run="r")
    assert chosen.uploads == [f"{tmp_path}/net.py:.launcher-model/r/net.py"]
