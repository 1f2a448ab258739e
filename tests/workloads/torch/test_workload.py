"""The torch workload without PyTorch: its settings, its tasks, its log and its images."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

import launcher
from launcher.display.summaries import result_facts
from launcher.planning.load import load_settings
from launcher.providers.ec2 import recipe
from launcher.providers.ec2.settings import RecipeSettings
from launcher.state.result import JobResult
from launcher.types import Failure
from launcher.workloads.base import NodeFacts, Placement
from launcher.workloads.rates import with_rates
from launcher.workloads.registry import create_workload
from launcher.workloads.torch import SPEC
from launcher.workloads.torch.models import MODELS
from tests.helpers import REPOSITORY, write

LOG = """\
warm-up step 1: 900.000 ms
step 10: {rate}.000 tokens/s, loss 6.9467, 100.000 ms
step 20: {rate}.900 tokens/s, loss nan, 100.000 ms
total for the whole cluster: {rate}.000 tokens/s
compute-only step 3: 80.000 ms
this worker's compute: 80.000 ms
a step takes 100.000 ms: 80.000 ms of compute and 20.000 ms of exposed communication
"""
TRACEBACK = '[rank1]: Traceback (most recent call last):\n[rank1]:   File "training.py", line 1\n[rank1]: {}'


def workload(gpus=0, **settings):
    return create_workload(load_settings({"workload": "torch", **settings}), gpus)


def read(made, text, task="worker/0"):
    reader = made.reader(task)
    return reader, reader.read_steps(text.splitlines())


def result_of(made, rate, **fields):
    readers = {slot.name: read(made, LOG.format(rate=rate), slot.name)[0] for slot in made.slots}
    return with_rates(
        JobResult(status="running", workload="torch", settings=made.settings, **fields), made.rates(readers)
    )


def tasks_of(made, addresses, **facts):
    nodes = [NodeFacts(address=at, home="/h", folder="/job", python="py", versions={}, **facts) for at in addresses]
    return made.tasks(
        [Placement(slot=slot, node=node, port=50000) for slot, node in zip(made.slots, nodes, strict=True)]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "lama-1b"}, r"no model lama-1b\. Did you mean llama-1b\?"),
        ({"xla": True}, r"xla \(use --compile\)"),
        ({"data_dir": "/data", "workload_args": ["--fast"]}, "does not support data_dir, what follows --"),
        ({"num_ps": 1}, "no parameter servers"),
        ({"model": "resnet50", "sequence_length": 64}, "resnet50 has no sequences"),
        ({"compile": True, "num_warmup_batches": 0}, "Raise --num_warmup_batches"),
        ({"model": "llama-70b"}, "would need at least .* GiB of memory"),
        ({"workload": "cnn", "strategy": "fsdp"}, "That is for --workload=torch"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.plan(**{"provider": "local", "workload": "torch", **settings})


def test_a_llama_chooses_the_workload_and_its_defaults():
    settings = create_workload(load_settings({"model": "llama-8b"}), 8).settings
    chosen = [settings[name] for name in ("strategy", "optimizer", "device", "num_gpus", "sequence_length")]
    assert chosen == ["fsdp", "adam", "gpu", 8, 2048]


def test_each_gpu_gets_a_process_and_nccl_is_watched_on_efa():
    made = workload(gpus=8, num_workers=2, num_gpus=4)
    visible = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    _, second = tasks_of(made, ["10.0.0.1", "10.0.0.2"], efa_interfaces=4, gpu_variables=visible)
    assert all(slot.can_use_efa and slot.gpus == 4 for slot in made.slots)
    assert second.argv[1] == "/job/nccl_log.sh" and visible.items() <= second.env.items()
    assert (
        " --nnodes=2 --node-rank=1 --nproc-per-node=4 " in second.argv[-1] and second.env["MASTER_ADDR"] == "10.0.0.1"
    )
    assert "--device=gpu" in second.argv[-1] and "OMP_NUM_THREADS" not in second.argv[-1]


@pytest.mark.parametrize(("addresses", "threads"), [("aa", "OMP_NUM_THREADS:-4"), ("ab", None)])
def test_only_ranks_on_one_machine_divide_its_cores(addresses, threads):
    _, second = tasks_of(workload(num_workers=2), addresses, hardware={"cores": 8})
    assert (second.env["RANK"], second.env["WORLD_SIZE"], second.env["MASTER_ADDR"]) == ("1", "2", "a")
    assert threads in second.argv[-1] if threads else "OMP_NUM_THREADS" not in second.argv[-1]


def test_only_the_timed_lines_are_steps_but_all_are_progress():
    reader, steps = read(workload(), LOG.format(rate=500))
    assert [(step.step, str(step.loss)) for step in steps] == [(10, "6.9467"), (20, "nan")]
    assert (reader.started, reader.progress, reader.check_finished()) == (True, 4, None)
    assert read(workload(), "step 1: 5.0 tokens/s, loss 1.0, 1.0 ms")[0].check_finished().kind == "bogus_result"


def test_the_mfu_of_llama_3_is_the_one_that_torchtitan_gives():
    made = workload(gpus=8, model="llama-8b", sequence_length=8192, num_workers=2)
    result = result_of(made, 16 * 6785, gpus=16, nodes=[{"name": "worker/0", "type": "p5.48xlarge"}])
    assert (result.throughput_per_device, round(result.mfu, 3)) == (6785, 0.397)
    assert result_facts(result)["step"] == "100.0 ms: 80.0 ms of compute and 20.0 ms of exposed communication (20%)"
    assert MODELS["resnet50"].flops_per_unit(224) == pytest.approx(24.5e9, rel=0.01)


@pytest.mark.parametrize(
    ("error", "kind", "advice"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "oom", "--strategy=fsdp"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried", "oom", "lower --batch_size"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu_fault", "faulty GPU"),
        ("RuntimeError: Connection closed by peer [10.0.0.1]:4000", "retryable_endpoint_failure", "lost its"),
    ],
)
def test_failures_are_those_of_a_pytorch_command(error, kind, advice):
    failure = read(workload(num_workers=2), TRACEBACK.format(error))[0].explain_exit(1)
    assert failure.kind == kind and failure.message.startswith("Rank 1 of worker/0") and advice in failure.message


def test_an_automatic_batch_is_halved_until_it_fits():
    made, oom = workload(gpus=1, batch_size="auto"), Failure("oom", "worker/0", "")
    assert made.remedy(oom) == "Trying batch size 256." and not workload(gpus=1).remedy(oom)
    made.apply_remedy(oom)
    assert "--batch_size=256" in tasks_of(made, "a")[0].argv[-1] and made.settings["batch_size"] == 256


def test_cluster_sizes_form_one_series_and_strategies_do_not(tmp_path):
    for workers, strategy, rate in [(1, "ddp", 1000), (2, "ddp", 1800), (4, "ddp", 3000), (4, "fsdp", 2000)]:
        result = result_of(workload(model="llama-tiny", num_workers=workers, strategy=strategy), rate)
        result = replace(result, job=f"{workers}-{strategy}", inputs={}, versions={"torch": "2.13.0"})
        write(tmp_path, {f"jobs/{result.job}/result.json": json.dumps(result.to_dict())})
    rows = launcher.report(tmp_path / "jobs").rows
    efficiencies = {row["job"]: row["efficiency"] for row in rows}
    assert efficiencies == {"1-ddp": 1, "2-ddp": 0.9, "4-ddp": 0.75, "4-fsdp": None}


def test_a_sweep_skips_another_benchmarks_model_and_refuses_a_typo():
    assert "no model vgg16" in SPEC.sweep_rules.skip_reason(load_settings({"workload": "torch", "model": "vgg16"}))
    with pytest.raises(launcher.SettingsError, match="Did you mean resnet50"):
        SPEC.sweep_rules.skip_reason(load_settings({"workload": "torch", "model": "resnet5O"}))


def test_the_probe_says_what_is_missing_and_how_to_get_it(tmp_path):
    write(tmp_path, {"transformers-4.57.0.dist-info/METADATA": "Name: transformers\nVersion: 4.57.0\n"})
    probe = [sys.executable, "-S", REPOSITORY / "launcher/payload/pytorch/probe.py", "0", "cache"]
    needs = workload().preparation().probe.arguments
    done = subprocess.run([*probe, *needs], env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert done.returncode and "has no torch and only transformers 4.57.0" in done.stderr and "--setup" in done.stderr


def test_a_launch_takes_only_an_image_of_its_own_framework(bare_ec2, monkeypatch, capsys):
    monkeypatch.delenv("AMI")

    def planned(**settings):
        return launcher.plan(**settings).requests[0]["ImageId"]

    bare = planned(workload="torch")
    assert "installs PyTorch.\n" in (said := capsys.readouterr().err) and "ami build --workload=torch" in said
    image = bare_ec2.make_image()
    tags = {"recipe": "any", "base": bare, "accelerator": "nvidia", "default_recipe": "true", "torch": "2.13.0"}
    bare_ec2.client.create_tags(
        Resources=[image], Tags=[{"Key": f"launcher:{key}", "Value": tags[key]} for key in tags]
    )
    try:
        assert (planned(workload="torch"), planned(workload="cnn")) == (image, bare)
        with pytest.raises(launcher.SettingsError, match="built with PyTorch, but this job needs TensorFlow"):
            planned(workload="cnn", ami=image)
    finally:
        bare_ec2.client.deregister_image(ImageId=image)


@pytest.mark.slow
def test_gpus_are_judged_by_pytorch_and_not_by_tensorflow(bare_ec2, monkeypatch, capsys):
    monkeypatch.delenv("AMI")
    monkeypatch.delenv("LAUNCHER_DEVICE")
    assert launcher.plan(workload="torch", worker_type="p6-b200.48xlarge").gpus == 8
    assert "framework of its own" not in capsys.readouterr().err
    with pytest.raises(launcher.SettingsError, match="bf16 cannot run on the T4"):
        launcher.plan(workload="torch", worker_type="g4dn.xlarge", precision="bf16")


def test_the_recipe_for_pytorch_refuses_the_settings_of_tensorflow():
    with pytest.raises(launcher.SettingsError, match="PyTorch does not use --tensorflow_version"):
        recipe.digest(RecipeSettings(tensorflow_version="2.19.1"), "cpu", "PyTorch")
