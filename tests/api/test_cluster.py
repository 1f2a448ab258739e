import pickle
import pkgutil
import signal
import subprocess
import sys

import pytest

import launcher
from tests.helpers import ENDLESS, finish, job_of, job_processes, log_containing, script


@pytest.mark.slow
def test_the_example_of_the_manual(anywhere):
    with launcher.Cluster(run="study", num_workers=2) as cluster:
        job = cluster.start(model="vgg16", batch_size=32)
        lines = list(job.logs(follow=True))
        result = job.wait()
        answers = cluster.exec("echo out; echo err >&2; exit 3")
        assert cluster.start(num_workers=1, num_ps=0).wait().nodes[0] == result.nodes[0]
    assert lines[-1] == "total images/sec: 201.00"
    assert (result.settings["model"], result.workload, result.provider) == ("vgg16", "tf_cnn_benchmarks", anywhere)
    assert [(answer.node, answer.exit_code, answer.output) for answer in answers] == [
        (name, 3, "out\nerr\n") for name in ("ps/0", "worker/0", "worker/1")
    ]
    assert launcher.status("study", provider=anywhere) == []
    assert list(job.logs("ps/0"))[-1] == "Running parameter server 0"


def test_leaving_ends_the_job_and_only_the_nodes_it_created(anywhere, home):
    outer = launcher.Cluster().up()
    with pytest.raises(ZeroDivisionError), launcher.Cluster(num_workers=2) as cluster:
        job = cluster.start(workload_args=script({"worker/0": ENDLESS}))
        log_containing(home, "worker/0", "images/sec")
        raise ZeroDivisionError
    assert not job_processes(job.id)
    assert [node.name for node in launcher.status("default")[0].nodes] == ["ps/0", "worker/0"]
    assert len(outer.terminate()) == 2
    assert launcher.status(provider=anywhere) == []


def test_following_goes_through_the_attempts(local):
    job = launcher.Cluster().start(workload_args=script({"worker/0@1": [["say", "first"], ["die"]]}))
    lines = list(job.logs(follow=True))
    assert ("first" in lines, lines[-1], job.wait().attempts) == (True, "total images/sec: 100.50", 2)


def test_the_constructor_does_nothing_and_start_checks_at_once(home):
    cluster = launcher.Cluster(provider="local", num_worker=2)
    with pytest.raises(launcher.SettingsError, match="Did you mean num_workers"):
        cluster.start()
    with pytest.raises(launcher.SettingsError, match="cannot change its cluster's run"):
        cluster.start(run="other")
    assert not home.exists()


def test_a_failure_carries_its_result_even_between_processes(local):
    with pytest.raises(launcher.LauncherError) as raised:
        launcher.launch(max_attempts=1, workload_args=script({"worker/0": [["exit", 5]]}))
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, launcher.JobFailed)
    assert "worker/0 exited with code 5" in str(error)
    assert isinstance(error.result, launcher.Result)


@pytest.mark.parametrize("detach", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_result_that_a_user_gets_is_the_public_one(local, detach):
    cluster = launcher.Cluster(detach=detach)
    results = [cluster.start(command="true").wait(), launcher.attach("default").wait()]
    results.append(cluster.start(command="sleep 600").cancel())
    with pytest.raises(launcher.JobFailed) as failed:
        cluster.start(command="false").wait()
    with pytest.raises(launcher.JobFailed) as attached:
        launcher.attach("default").wait()
    results += [failed.value.result, attached.value.result, launcher.attach("default").cancel()]
    results += [launcher.status("default")[0].job, launcher.launch(command="true", detach=detach)]
    assert [type(result) for result in results] == [launcher.Result] * 8
    launcher.attach("default").wait()


def test_keyboard_interrupt_stops_the_tasks_and_is_raised(local, home):
    # Python installs this handler itself, unless the suite was started in the background.
    program = "import launcher, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    program += f"launcher.launch(workload_args={script({'worker/0': ENDLESS})})"
    process = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True)
    log = log_containing(home, "worker/0", "images/sec")
    process.send_signal(signal.SIGINT)
    assert finish(process).stderr.endswith("KeyboardInterrupt\n")
    assert not job_processes(job_of(log))
    assert launcher.status("default")[0].job.status == "interrupted"


def test_a_job_that_nobody_waits_for_still_finishes(local):
    subprocess.run([sys.executable, "-c", "import launcher; launcher.Cluster().start()"], check=True)
    assert launcher.status("default")[0].job.status == "succeeded"


def test_no_module_shadows_a_public_name():
    assert {module.name for module in pkgutil.iter_modules(launcher.__path__)}.isdisjoint(launcher.__all__)
