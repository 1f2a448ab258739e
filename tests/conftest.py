import os

import pytest

from tests.rigs.isolation import isolate, refuse_other_connections

ISOLATION = isolate()
refuse_other_connections()

import launcher  # noqa: E402
from tests.helpers import REPOSITORY, make_checkout  # noqa: E402
from tests.rigs.simulated_ec2 import SimulatedEc2, upstream_program, why_unavailable  # noqa: E402


def pytest_report_header():
    return f"network isolation: {ISOLATION}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("namespaces") and ISOLATION != "namespaces":
        pytest.skip("needs root and iproute2, to give each simulated instance its own network")
    if item.get_closest_marker("upstream") and not upstream_program():
        pytest.skip("set TF_BENCHMARKS_DIR to a checkout of tensorflow/benchmarks to run this")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty LAUNCHER_HOME and HOME, and none of the developer's settings."""
    for name in list(os.environ):
        if name.startswith("LAUNCHER_") or name in (
            "AMI",
            "KEY_NAME",
            "SSH_KEY_PATH",
            "SECURITY_GROUP",
            "LIMIT_TO_KEY",
        ):
            monkeypatch.delenv(name)
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("LAUNCHER_HOME", str(tmp_path / "launcher home"))
    yield tmp_path / "launcher home"
    for run in launcher.status(provider="local"):
        launcher.terminate(run=run.run, provider="local", all_owners=True, quiet=True)


@pytest.fixture
def local(tmp_path, monkeypatch):
    """Launches go to the local provider and run the stand-in. Returns its folder."""
    monkeypatch.setenv("LAUNCHER_PROVIDER", "local")
    monkeypatch.setenv("LAUNCHER_BENCHMARKS_DIR", str(tmp_path / "check out"))
    return make_checkout(tmp_path / "check out")


@pytest.fixture(scope="session")
def simulated_ec2():
    if reason := why_unavailable():
        pytest.skip(reason)
    with SimulatedEc2() as rig:
        yield rig


@pytest.fixture
def plain_ec2(simulated_ec2, monkeypatch):
    """Launches go to the simulated EC2, whose nodes have what scripts/simulated-ec2 gives them."""
    for name, value in simulated_ec2.environment.items():
        monkeypatch.setenv(name, value)
    yield simulated_ec2
    simulated_ec2.control("reset")


@pytest.fixture
def ec2(plain_ec2, tmp_path):
    """The same, with the stand-in as the benchmark. `ec2.image` becomes each node's home."""
    rig = plain_ec2
    rig.image = tmp_path / "image"
    rig.program = make_checkout(rig.image / "git0/benchmarks")
    rig.configure(image=str(rig.image))
    return rig


@pytest.fixture(params=["local", "ec2"])
def anywhere(request):
    """Runs the test once on each provider."""
    request.getfixturevalue(request.param)
    return request.param
