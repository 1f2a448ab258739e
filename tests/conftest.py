import functools
import gc
import os

import pytest

from tests.rigs.isolation import isolate, refuse_other_connections

gc.set_threshold(50_000)
os.environ["RIG_LEAN_IMPORTS"] = "1"  # See rigs/lean_imports.py.
ISOLATION = isolate()
refuse_other_connections()

import launcher  # noqa: E402
from launcher.remote.ssh import connection  # noqa: E402
from tests.helpers import REPOSITORY, forget_settings, make_checkout  # noqa: E402
from tests.rigs import kubernetes  # noqa: E402
from tests.rigs.simulated_ec2 import SimulatedEc2, upstream_program, why_unavailable  # noqa: E402

collect_ignore = ["real_boot"]  # scripts/test-real-boot installs what these need, and names their folder.


def pytest_report_header():
    return f"network isolation: {ISOLATION}"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:  # Or each of pytest's workers starts its TensorFlow processes.
            item.add_marker(pytest.mark.xdist_group("lab"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("slow: add --all to run this")
    if item.get_closest_marker("namespaces") and ISOLATION != "namespaces":
        pytest.skip("needs root and iproute2, to give each simulated instance its own network")
    if item.get_closest_marker("upstream") and not upstream_program():
        pytest.skip("set TF_BENCHMARKS_DIR to a checkout of tensorflow/benchmarks to run this")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty LAUNCHER_HOME and HOME, and none of the developer's settings."""
    forget_settings(monkeypatch.delenv)
    monkeypatch.setenv("LAUNCHER_TELEMETRY", "false")  # It is much of a small job's cost. See the next fixture.
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("LAUNCHER_HOME", str(tmp_path / "launcher home"))
    yield tmp_path / "launcher home"
    for run in launcher.status(provider="local"):
        launcher.terminate(run=run.run, provider="local", all_owners=True, force=True, quiet=True)


@pytest.fixture
def telemetry(home, monkeypatch):
    """On, as it is for users."""
    monkeypatch.delenv("LAUNCHER_TELEMETRY")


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
    denied = simulated_ec2.control("history")["denied"]
    simulated_ec2.control("reset")
    assert not denied, "docs/iam-policy.json does not cover these"


@pytest.fixture
def ec2(plain_ec2, tmp_path):
    """The same, with the stand-in as the benchmark. `ec2.image` becomes each node's home."""
    rig = plain_ec2
    rig.image = tmp_path / "image"
    rig.program = make_checkout(rig.image / "git0/benchmarks")
    rig.configure(image=str(rig.image))
    return rig


@pytest.fixture
def bare_ec2(ec2, monkeypatch):
    """The same, for a user who has only credentials and an image."""
    for name in ec2.environment.keys() - ec2.bare_environment.keys():
        monkeypatch.delenv(name)
    return ec2


@pytest.fixture(scope="module")
def cluster():
    """Give a module that uses it an xdist_group, or each of pytest's workers starts one."""
    if reason := kubernetes.why_unavailable():
        pytest.skip(reason)
    with kubernetes.Kubernetes() as started:
        yield started


@pytest.fixture
def k8s(cluster, monkeypatch):
    """Launches go to a new namespace, under the shipped Role. Returns a kubectl that is its administrator."""
    name, variables = cluster.new_namespace()
    for variable, value in {**variables, "LAUNCHER_IMAGE": kubernetes.BUSYBOX}.items():
        monkeypatch.setenv(variable, value)
    yield functools.partial(cluster.kubectl, f"--namespace={name}")
    cluster.kubectl("delete", f"--namespace={name}", "jobs,pods", "--all", "--wait=false")


@pytest.fixture
def quick_links(monkeypatch):
    """In this process, a silent link is given up in seconds."""
    for name, seconds in {"PING_SECONDS": 0.5, "DEAD_LINK_SECONDS": 2, "TRY_SECONDS": 2}.items():
        monkeypatch.setattr(connection, name, seconds)


@pytest.fixture(params=["local", "ec2"])
def anywhere(request):
    """Runs the test once on each provider."""
    request.getfixturevalue(request.param)
    return request.param
