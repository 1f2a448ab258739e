"""The settings files for GPU clusters in docs/examples."""

import importlib.util

import pytest
import yaml

import launcher
from tests.helpers import REPOSITORY, output
from tests.rigs.shared_storage import make_lustre, mountable_folder

EXAMPLES = REPOSITORY / "docs/examples"


@pytest.fixture
def gpu_account(bare_ec2, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    for name in ("AMI", "LAUNCHER_DEVICE"):
        monkeypatch.delenv(name)
    return bare_ec2


def test_nccl_tests_passes_plan(gpu_account):
    plan = launcher.plan(config="nccl-tests.yaml", quiet=True)
    (request,) = plan.requests
    assert plan.summary.endswith(", in public.ecr.aws/hpc-cloud/nccl-tests:latest")
    assert "\n" not in plan.commands["worker/0"]
    assert (request["MinCount"], len(request["NetworkInterfaces"])) == (2, 33)


def test_llama_passes_plan_in_the_zone_of_its_file_system(gpu_account, capsys):
    file_system, clients = make_lustre(gpu_account, zone="us-east-1b")
    plan = launcher.plan(config="llama-p5.yaml", volume=f"fsx:{file_system}:/fsx", security_group=["ssh-only", clients])
    (request,) = plan.requests
    assert (request["MinCount"], len(request["NetworkInterfaces"])) == (4, 33)
    assert request["Placement"]["GroupName"].endswith("us-east-1b")
    assert "TensorFlow" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_llama_script_trains_and_resumes_on_two_nodes(ec2):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs Transformers, which `scripts/test --all` installs")
    example = yaml.safe_load((EXAMPLES / "llama-p5.yaml").read_text())
    settings = {name: example[name] for name in ("metric", "unit", "metric_scope")}
    file_system, clients = make_lustre(ec2)
    settings |= {"volume": f"fsx:{file_system}:/tmp/fsx", "output": "/tmp/fsx/llama"}
    twice = "\n".join(
        f"LLAMA_FLAGS='--size=tiny --tokens=16 --steps={steps}'; {example['command']}" for steps in (3, 9)
    )
    with mountable_folder(ec2):
        result = launcher.launch(
            num_workers=2,
            security_group=["ssh-only", clients],
            upload=EXAMPLES / example["upload"],
            command=twice,
            **settings,
        )
    assert (result.unit, output(result).count("step 3:"), output(result).count("step 9:")) == ("tokens/s", 1, 1)
    assert result.throughput > 0 and result.attempts == 1
