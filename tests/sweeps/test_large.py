"""The cells of a sweep share what is the same for them. Each is still loaded and checked as a launch of its own."""

import hashlib
import json

import pytest

import launcher
from launcher.errors import SettingsError
from launcher.planning.load import load_settings
from launcher.sweeps import keys
from launcher.sweeps.cells import expand


@pytest.fixture
def slow_digests(monkeypatch):
    """The texts that were digested slowly. It forgets them when called, as a new process would."""

    def count(name, text, salt, rounds):
        texts.append(text)
        return real(name, text, salt, 1)

    def take():
        taken = len(texts)
        texts.clear()
        keys._slow_digest.cache_clear()
        return taken

    texts, real = [], hashlib.pbkdf2_hmac
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", count)
    take()
    yield take
    take()


def test_each_cell_has_the_settings_that_a_launch_with_its_values_has():
    matrix = {"provider": ["local", "ec2"], "workload": ["cnn", "torch"], "batch_size": [8, None, "auto"]}
    cells = expand({"matrix": {**matrix, "num_workers": [1, 2]}, "num_batches": 7}, {}).cells
    assert len(cells) == 24
    for cell in cells:
        assert cell.settings == load_settings({**cell.values, "num_batches": 7, "run": cell.run})


@pytest.mark.slow
def test_one_bad_cell_of_ten_thousand_is_refused_by_name():
    matrix = {"optimizer": ["sgd", "adam"], "forward_only": [False, True], "num_batches": list(range(1, 2501))}
    others = [number for number in matrix["num_batches"] if number != 1234]
    exclusion = {"optimizer": "adam", "forward_only": True, "num_batches": others}
    with pytest.raises(SettingsError) as refusal:
        launcher.sweep({"matrix": matrix, "exclude": [exclusion]}, workload="cnn", provider="local", dry_run=True)
    assert str(refusal.value).startswith("optimizer=adam forward_only=True num_batches=1234: ")


def test_ec2_is_asked_no_more_for_many_cells_than_for_one(ec2):
    def calls_for(matrix):
        before = len(ec2.control("history")["calls"])
        results = launcher.sweep({"command": "true", "matrix": matrix}, dry_run=True)
        return len(ec2.control("history")["calls"]) - before, [result.hourly_cost for result in results]

    calls, (price,) = calls_for({"num_workers": [1]})
    more_calls, prices = calls_for({"num_workers": [1, 2, 4], "env": ["A=1", "A=2"]})
    assert more_calls <= calls
    assert prices == pytest.approx([price * workers for workers in (4, 4, 2, 2, 1, 1)])


def test_a_limit_refuses_only_the_cells_above_it_although_they_share_the_prices(ec2):
    price = launcher.sweep({"command": "true"}, dry_run=True)[0].hourly_cost
    with pytest.raises(SettingsError, match=r"^num_workers=3: "):
        launcher.sweep({"command": "true", "num_workers": [1, 3, 2]}, max_hourly_cost=2.5 * price, dry_run=True)


@pytest.mark.slow
def test_only_new_values_of_env_are_digested_again(local, home, slow_digests):
    def statuses(*values, **settings):
        sweep = {"command": "true", "matrix": {"env": [f"TOKEN=secret-{value}" for value in values]}}
        return [result.status for result in launcher.sweep(sweep, **settings)]

    assert (statuses(1, 2, 3, dry_run=True), slow_digests()) == (["planned"] * 3, 0)
    assert (statuses(1, 2, 3), slow_digests()) == (["succeeded"] * 3, 4)
    assert (statuses(1, 2, 3, dry_run=True), slow_digests()) == (["succeeded"] * 3, 1)
    assert (statuses(1, 2, 3, 4, dry_run=True), slow_digests()) == (["succeeded"] * 3 + ["planned"], 3)
    assert statuses(3, 4, 1, dry_run=True) == ["succeeded", "planned", "succeeded"]

    path = home / "sweeps/sweep/sweep.json"
    assert "secret" not in path.read_text()
    document = json.loads(path.read_text())
    del document["env_digests"]  # As release 0.1.0 stored it.
    path.write_text(json.dumps(document))
    assert statuses(1, 2, 3, dry_run=True) == ["succeeded"] * 3
