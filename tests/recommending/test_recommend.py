"""`recommend` from its settings to its answer."""

import json
import re
import shlex
import signal
import time

import pytest

import launcher
from launcher.recommending import runner, search
from launcher.state.sweep_record import SweepRecord
from tests.helpers import cli, eventually, finish, log_containing, script, start_cli
from tests.rigs.shared_storage import default_subnet, make_efs, mountable_folder

G_QUOTA, P_QUOTA = "L-DB2E81BA", "L-417A185B"
PRICES = {"g4dn.xlarge": "0.5", "g5.xlarge": "1.0", "c5.large": "0.1"}


@pytest.fixture
def priced(ec2):
    ec2.configure(prices=PRICES)
    return ec2


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def by_shape(answer):
    return {(shape["worker_type"], shape["num_workers"]): shape for shape in answer.shapes}


def tried(answer):
    return [shape for shape, row in by_shape(answer).items() if row["job"]]


@pytest.mark.slow
def test_it_finds_the_cheapest_shape_in_time_and_a_second_command_pays_for_nothing(priced, training, tmp_path):
    settings = {**training, "worker_type": "g4dn.xlarge,g5.xlarge", "num_workers": "1,2,4", "max_cost": 5}
    settings |= {"work": 3.6e6, "deadline_hours": 6}
    answer = launcher.recommend(**settings)
    best, shapes = answer.best, by_shape(answer)
    assert (best["worker_type"], best["num_workers"], best["measured"]) == ("g4dn.xlarge", 2, True)
    assert best["hours"] == pytest.approx(1000 / 181.82 + best["startup_seconds"] / 3600)
    assert (best["throughput"], best["cost"]) == (181.82, pytest.approx(best["hours"] * 2 * 0.5))
    assert sorted(tried(answer)) == [("g4dn.xlarge", 1), ("g4dn.xlarge", 2), ("g5.xlarge", 1)]
    predicted = shapes["g4dn.xlarge", 4]
    assert (predicted["measured"], predicted["low"] < 347.83 < predicted["high"]) == (False, True)
    assert (priced.instances(), priced.own_groups()) == ([], [])
    assert answer.to_dict()["spot"]["saving"] == pytest.approx(best["hours"] * 2 * (0.5 - 0.25))

    launches = len(priced.calls("RunInstances"))
    done = cli("recommend", *flags(settings), "--html=answer.html")
    assert done.stdout.startswith("The cheapest way to train 3.6 million samples within 6 h is 2 x g4dn.xlarge: 5.5")
    assert all(text in done.stdout for text in ("runner-up", "fastest", "--spot", "[1]", "(2)", "converges"))
    assert "<img" in (tmp_path / "project/answer.html").read_text()
    (tmp_path / "project/answer.txt").write_text(done.stdout)
    (tmp_path / "project/answer.json").write_text(cli("recommend", *flags(settings), "--json").stdout)
    assert launcher.recommend(**settings).best == json.loads((tmp_path / "project/answer.json").read_text())["best"]
    assert (len(priced.calls("RunInstances")), "have cost" in done.stderr) == (launches, False)
    assert len({result["inputs"]["uploads"] for result in answer.to_dict()["trials"]}) == 1


def test_without_prices_it_ranks_by_time_and_predicts_above_the_largest_trial(training):
    answer = launcher.recommend(**training, provider="local", num_workers=[4], max_trial_workers=2, work=1e6)
    sizes = [result["settings"]["num_workers"] for result in answer.to_dict()["trials"]]
    assert (sizes, answer.shapes) == ([1, 2], [answer.best])
    assert (answer.best["measured"], answer.best["cost"], answer.best["worker_type"]) == (False, None, None)
    assert answer.best["throughput"] == pytest.approx(347.83, rel=0.03)
    assert str(answer).startswith("The fastest way to train 1 million samples is 4 workers: ")
    assert max(len(line) for line in answer.to_text(80).splitlines() if answer.command not in line) <= 80
    assert "No trial has confirmed it because of --max_trial_workers=2" in str(answer)


def test_without_work_it_gives_no_hours_and_its_command_has_the_users_flags_but_no_secret(training, monkeypatch):
    more = {"env": {"HF_TOKEN": "hf_abcdefghij", "MODE": "fast"}, "output": "my out", "run": "mine", "quiet": True}
    answer = launcher.recommend(**training, **more, provider="local", num_workers=1, telemetry=False)
    words = shlex.split(answer.command)
    expected = {"--num_workers=1", "--env=HF_TOKEN", "--env=MODE=fast", "--output=my out", "--run=mine"}
    expected |= {"--provider=local", "--telemetry=false", *flags(training)}
    assert {word for word in words if word.startswith("--")} == expected
    assert "hf_abcdefghij" not in json.dumps(answer.to_dict()) + str(answer) + answer._repr_html_()
    assert "First export HF_TOKEN." in str(answer)
    assert (answer.best["hours"], answer.to_dict()["trials"][0]["run"]) == (None, "mine-recommend")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghij")
    assert cli("plan", *(word for word in words if word.startswith("--"))).returncode == 0


def test_a_rate_that_may_be_one_workers_gives_no_answer(training):
    answer = launcher.recommend(**training | {"command": "python3 train.py --all"}, provider="local", num_workers="2,4")
    assert (answer.best, answer.command, tried(answer)) == (None, None, [(None, 2)])
    assert "--metric_scope" in str(answer)
    assert all(shape["throughput"] is None for shape in answer.shapes)


def test_a_failing_command_costs_one_trial_and_exits_with_1():
    done = cli("recommend", "--provider=local", "--command=echo no such dataset; exit 4")
    assert (done.returncode, done.stdout.startswith("There is no recommendation.")) == (1, True)
    assert "For its logs: " in done.stdout
    assert ("no such dataset" in done.stdout, len(launcher.history().jobs)) == (True, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": "1,x"}, "num_workers cannot be 'x'"),
        ({"num_workers": "1,,2"}, "write one value, or several"),
        ({"num_workers": "1,000"}, "ambiguous"),
        ({"num_workers": range(1, 10**9)}, "more than 200 shapes"),
        ({"work": "20B"}, "work cannot be '20B'"),
        ({"work": 0}, "greater than 0"),
        ({"deadline_hours": 3}, "--deadline_hours needs --work"),
        ({"max_cost": 5}, "has no prices"),
        ({"worker_type": "a,b"}, "has no instance types"),
        ({"detach": True}, "cannot detach"),
        ({"runs": 3}, "no setting runs"),
        ({"num_ps": [1, 2], "workload": "torch"}, "has no parameter servers"),
        ({"workload": "check"}, "trains nothing"),
        ({"workload": "triton", "url": "127.0.0.1:9"}, "Name one of --models"),
    ],
)
def test_wrong_settings_are_refused_before_any_trial(settings, message, home):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.recommend(provider="local", **settings)
    assert not (home / "runs").exists()


def test_lists_may_come_from_a_file_or_a_variable(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("provider: local\ncommand: 'true'\nnum_workers: [2, 3]\n")
    monkeypatch.setenv("LAUNCHER_MAX_TRIAL_WORKERS", "3")
    assert list(by_shape(launcher.recommend(config=tmp_path / "mine.yaml", dry_run=True))) == [(None, 2), (None, 3)]
    monkeypatch.setenv("LAUNCHER_NUM_WORKERS", "1, 3")
    assert list(by_shape(launcher.recommend(config=tmp_path / "mine.yaml", dry_run=True))) == [(None, 1), (None, 3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "On EC2, recommend needs --max_cost"),
        ({"max_cost": 0.01}, r"pays for no trial. The cheapest, 1 x g4dn.xlarge, needs a limit of about \$0.05"),
        ({"max_cost": 5, "worker_type": "g4dn.xlarge,g5.xlrage"}, "no instance type g5.xlrage"),
        ({"max_cost": 5, "region": "us-east-1,us-west-2"}, "one region"),
    ],
)
def test_on_ec2_more_is_refused(priced, settings, message):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.recommend(**{"command": "true", "worker_type": "g4dn.xlarge", "num_workers": 1, **settings})
    assert priced.calls("RunInstances") == []


@pytest.mark.slow
def test_a_dry_run_proposes_types_that_the_quota_allows_and_prices_their_first_trials(priced, home):
    priced.configure(quotas={G_QUOTA: 4, P_QUOTA: 0})
    done = cli("recommend", "--command=true", "--num_workers=1,2", "--max_cost=9", "--dry_run", "--json")
    answer = json.loads(done.stdout)
    first = {trial["worker_type"]: trial["trial_cost"] for trial in answer["next_trials"]}
    assert first == pytest.approx(
        {"g4dn.xlarge": 0.5 / 12, "g5.xlarge": 1 / 12, "g6.xlarge": 1 / 12, "g6e.xlarge": 1 / 12}
    )
    assert all("The quota is 4" in shape["reason"] for shape in answer["shapes"] if shape["num_workers"] == 2)
    assert (done.returncode, priced.calls("RunInstances"), (home / "sweeps").exists()) == (0, [], False)


def test_an_account_without_any_gpu_quota_is_told_the_least_to_ask_for(priced):
    priced.configure(quotas={G_QUOTA: 0, P_QUOTA: 0})
    with pytest.raises(
        launcher.CloudError, match=r"None of g6.xlarge, .* 1 x g6.xlarge: The launch needs 4 more"
    ) as caught:
        launcher.recommend(command="true", max_cost=5)
    assert str(caught.value).count("request-service-quota-increase") == 1


def test_a_second_search_under_the_same_name_prints_only_why_it_cannot_run():
    with SweepRecord.named("recommend").lock():
        done = cli("recommend", "--provider=local", "--command=true", "--num_workers=1")
    assert (done.returncode, done.stdout, "running already" in done.stderr) == (3, "", True)


@pytest.mark.slow
def test_a_search_that_stops_for_money_says_which_limit_lets_it_go_on(priced, training):
    priced.configure(prices={"g4dn.xlarge": "0.5", "g5.xlarge": "30"})
    settings = {**training, "worker_type": "g4dn.xlarge,g5.xlarge", "num_workers": 1}
    first = launcher.recommend(**settings, max_cost=0.5)
    assert (len(tried(first)), by_shape(first)["g5.xlarge", 1]["reason"]) == (
        1,
        "Not tried, because of --max_cost=0.5.",
    )
    limit = re.search(r"With a limit of \$([\d.]+)", str(first))[1]
    launches = len(priced.calls("RunInstances"))
    launcher.recommend(**settings, max_cost=limit)
    assert [call["InstanceType"] for call in priced.calls("RunInstances")[launches:]] == ["g5.xlarge"]


@pytest.mark.slow
def test_types_without_quota_capacity_or_memory_are_listed_with_the_reason(priced, training):
    full = {"action": "RunInstances", "code": "InsufficientInstanceCapacity", "when": {"InstanceType": "g6.xlarge"}}
    priced.configure(quotas={P_QUOTA: 0}, faults=[full])
    too_small = "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1"
    command = f"case $PWD in *g4dn*) echo 'Traceback (most recent call last):'; {too_small};; esac; python3 train.py"
    types = "g4dn.xlarge,g5.xlarge,g6.xlarge,p4d.24xlarge"
    answer = launcher.recommend(**training | {"command": command}, worker_type=types, num_workers=1, max_cost=5)
    reasons = {name: row["reason"] for (name, _), row in by_shape(answer).items()}
    assert (answer.best["worker_type"], priced.instances()) == ("g5.xlarge", [])
    for name, words in {
        "g4dn.xlarge": "out of memory",
        "g6.xlarge": "no capacity",
        "p4d.24xlarge": "quota",
    }.items():
        assert words in reasons[name]
        assert f"1 x {name}: " in str(answer)


@pytest.mark.slow
def test_it_compares_parameter_servers_for_tf_cnn_benchmarks(priced):
    lists = {"worker_type": "g4dn.xlarge", "num_workers": 2, "num_ps": [1, 2], "ps_type": ["c5.large", "c5n.large"]}
    answer = launcher.recommend(**lists, work=1e6, max_cost=5, workload_args=script({}))
    assert (answer.best["num_ps"], answer.best["ps_type"], answer.best["hourly_cost"]) == (1, "c5.large", 1.1)
    assert (len(answer.shapes), "--num_ps=1 --ps_type=c5.large" in answer.command) == (4, True)


@pytest.mark.slow
def test_a_trial_is_stopped_while_the_money_still_covers_ending_its_nodes(priced, monkeypatch):
    monkeypatch.setattr(search, "FIRST_TRIAL_SECONDS", 1)
    priced.configure(prices={"g4dn.xlarge": "3600"})  # A dollar a second.
    limit = search.TEARDOWN_SECONDS + 20
    answer = launcher.recommend(command="sleep 600", worker_type="g4dn.xlarge", num_workers=1, max_cost=limit)
    assert (answer.best, priced.instances()) == (None, [])
    assert 19 < answer.to_dict()["spent"] <= limit
    assert f"stopped at --max_cost={limit}" in str(answer)


@pytest.mark.slow
def test_after_a_kill_the_nodes_have_a_deadline_within_the_limit_and_the_same_command_goes_on(priced, training, home):
    settings = {**training, "worker_type": "g4dn.xlarge", "num_workers": 1, "max_cost": 1}
    began, process = time.time(), start_cli("recommend", *flags(settings))
    log_containing(home, "worker/0", "samples/sec")
    process.kill()
    finish(process)
    (node,) = launcher.status()[0].nodes
    held_back = search.TEARDOWN_SECONDS - runner.HEAD_START_SECONDS
    assert began < node.deadline + held_back - 2 * 3600 <= time.time() + 1
    assert (launcher.recommend(**settings).best["throughput"], priced.instances()) == (100, [])


@pytest.mark.slow
def test_a_trial_that_ran_on_to_its_deadline_has_used_up_the_money(priced, training, home):
    settings = {**training, "worker_type": "g4dn.xlarge", "num_workers": 1, "max_cost": 1}
    process = start_cli("recommend", *flags(settings))
    log_containing(home, "worker/0", "samples/sec")
    path = home / "sweeps/recommend/sweep.json"
    eventually(lambda: json.loads(path.read_text())["billing"])
    process.kill()
    finish(process)
    record = json.loads(path.read_text())  # As it would be a day later.
    record["busy_until"] -= 86400
    for node in record["billing"].values():
        node["counted"] -= 86400
    path.write_text(json.dumps(record))
    priced.client.terminate_instances(InstanceIds=priced.ids("worker"))
    eventually(lambda: not priced.instances())
    answer = launcher.recommend(**settings).to_dict()
    assert (answer["best"], len(priced.calls("RunInstances"))) == (None, 1)
    assert answer["spent"] == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_the_nodes_of_a_killed_search_do_not_use_up_the_quota_of_its_other_types(priced, training, home):
    priced.configure(quotas={G_QUOTA: 4})
    settings = {**training, "worker_type": "g4dn.xlarge,g5.xlarge", "num_workers": 1, "max_cost": 1}
    process = start_cli("recommend", *flags(settings))
    log_containing(home, "worker/0", "samples/sec")
    process.kill()
    finish(process)
    assert tried(launcher.recommend(**settings)) == [("g4dn.xlarge", 1), ("g5.xlarge", 1)]


@pytest.mark.slow
def test_ctrl_c_ends_the_nodes_and_says_that_the_search_did_not_finish(priced, home):
    process = start_cli("recommend", "--command=echo up; sleep 600", "--worker_type=g4dn.xlarge", "--max_cost=1")
    log_containing(home, "worker/0", "up")
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, "The search did not finish" in done.stdout) == (130, True)
    eventually(lambda: not priced.instances())


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_trial_cannot_overwrite_checkpoints_on_a_volume(priced):
    with mountable_folder(priced) as share:
        (share / "weights").write_text("mine")
        (share / "weights").chmod(0o666)
        volume = f"efs:{make_efs(priced, [default_subnet(priced, 'us-east-1b')])}:/tmp/efs"
        lists = {"worker_type": "g4dn.xlarge", "num_workers": 1}
        answer = launcher.recommend(**lists, volume=volume, command="echo trial >/tmp/efs/weights", max_cost=1)
        assert ((share / "weights").read_text(), "$LAUNCHER_CHECKPOINT_DIR" in str(answer)) == ("mine", True)
