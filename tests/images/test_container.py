"""ECR is moto's, and the engine a stand-in that notes what it is given."""

import json
import os
import re

import boto3
import pytest

from tests.helpers import REPOSITORY, cli, install_program

DIGEST = f"sha256:{'ab' * 32}"
ENGINE = f"""
echo "$@" >>"$CALLS"
for last; do :; done
case $1 in
  login) echo "password $(cat)" >>"$CALLS" ;;
  build) ls "$last" >>"$CALLS" ;;
  push)
    [ -z "$DENIED" ] || {{ echo "denied: requested access" && exit 1; }}
    case $2 in
      --digestfile=*) printf {DIGEST} >"${{2#*=}}"; echo "Copying blob sha256:{"cd" * 32}" ;;
      *) echo "tag: digest: {DIGEST} size: 1573" ;;
    esac
esac
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    for name in ("docker", "podman"):
        install_program(tmp_path / "bin", name, ENGINE)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return lambda: (tmp_path / "calls").read_text().splitlines()


@pytest.fixture
def ecr(monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    yield boto3.Session().client("ecr")
    server.stop()


def test_it_goes_to_a_new_repository_in_ecr(ecr, calls):
    first, second = cli("ami", "build", "--container"), cli("ami", "build", "--container", "--json")
    (repository,) = ecr.describe_repositories()["repositories"]
    uri = repository["repositoryUri"]
    assert first.stdout == f"export LAUNCHER_IMAGE={uri}@{DIGEST}\n", first.stderr
    assert "Created" in first.stderr and "Created" not in second.stderr
    assert json.loads(second.stdout)["digest"] == DIGEST
    login, password, build, *context, push = calls()[: len(calls()) // 2]
    assert login == f"login --username=AWS --password-stdin {uri.partition('/')[0]}"
    assert password.split()[1] not in first.stderr + login
    assert "--build-arg=ACCELERATOR=nvidia" in build and sorted(context) == [
        "Dockerfile",
        "constraints.txt",
        "setup.sh",
        "uv_install.py",
    ]
    assert f"--tag={push.removeprefix('push ')} " in build and push.startswith(f"push {uri}:nvidia-")


def test_podman_pushes_to_any_registry(calls):
    words = ["--image=registry.example:5000/ml/bench:v1", "--device=cpu", "--tensorflow_version=2.19.1"]
    done = cli("ami", "build", "--container", "--engine=podman", *words)
    assert done.stdout == f"export LAUNCHER_IMAGE=registry.example:5000/ml/bench@{DIGEST}\n", done.stderr
    assert re.findall(r"--build-arg=(\S+)", calls()[0]) == ["ACCELERATOR=cpu", "TENSORFLOW_VERSION=2.19.1"]


def test_the_printed_variable_leads_the_next_build_to_the_same_repository(calls, monkeypatch):
    monkeypatch.setenv("LAUNCHER_IMAGE", f"registry.example/bench@sha256:{'0' * 64}")
    assert cli("ami", "build", "--container").stdout == f"export LAUNCHER_IMAGE=registry.example/bench@{DIGEST}\n"


def test_a_refused_push_says_what_to_do(calls, monkeypatch):
    monkeypatch.setenv("DENIED", "yes")
    done = cli("ami", "build", "--container", "--image=registry.example/bench")
    assert (done.returncode, done.stdout) == (3, "") and "docker login" in done.stderr


def test_without_an_engine_nothing_is_created(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    done = cli("ami", "build", "--container")
    assert done.returncode == 2 and "needs docker or podman" in done.stderr


def test_the_dockerfile_passes_on_every_option_of_the_setup_script():
    options = set(re.findall(r'(?m)^: "\$\{(\w+):=', (REPOSITORY / "ami/setup.sh").read_text()))
    arguments = set(re.findall(r"(?m)^ARG (\w+)", (REPOSITORY / "ami/Dockerfile").read_text()))
    assert arguments - {"APT_PACKAGES"} == options - {"CHECK_DEVICE", "CONSTRAINTS"}


def test_an_image_for_pytorch_has_its_own_script_and_tag(calls):
    for workload in ("torch", "cnn"):
        assert (
            cli("ami", "build", "--container", "--image=registry.example/b", f"--workload={workload}").returncode == 0
        )
    build, *context, push = calls()[:6]
    assert "--build-arg=APT_PACKAGES=g++ python3-dev" in build and "constraints_torch.txt" in context
    assert push.startswith("push registry.example/b:nvidia-") and push != calls()[-1]
