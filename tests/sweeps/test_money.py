"""`max_cost` holds or refuses."""

import pytest

import launcher
from tests.helpers import ENDLESS, cli, eventually, finish, log_containing, script, start_cli

NO_PRICES = [{"action": "GetProducts", "code": "AccessDeniedException"}]


def test_it_refuses_cells_without_a_price(ec2, monkeypatch):
    ec2.configure(prices={"c5.large": None})
    monkeypatch.setenv("LAUNCHER_MAX_COST", "5")
    with pytest.raises(launcher.SettingsError, match="num_ps=1: max_cost cannot be checked"):
        launcher.sweep({"num_ps": [0, 1]})
    assert ec2.calls("RunInstances") == []


def test_it_refuses_a_provider_without_prices(local, tmp_path):
    with pytest.raises(launcher.SettingsError, match="max_cost cannot be checked: --provider=local"):
        launcher.sweep({"max_cost": 5})
    (tmp_path / "study.yaml").write_text("max_cost: 5\n")
    done = cli("export", "tekton", "--image=any", f"--sweep={tmp_path / 'study.yaml'}")
    assert (done.returncode, "max_cost cannot be checked" in done.stderr) == (2, True)


@pytest.mark.slow
def test_it_runs_nothing_on_a_node_whose_cost_cannot_be_counted(ec2):
    ec2.configure(faults=NO_PRICES)
    launcher.Cluster(run="sweep", num_ps=0).up()
    ec2.configure(faults=[])
    (result,) = launcher.sweep({"num_ps": 0, "max_cost": 5})
    assert (result.job, "max_cost cannot be checked" in str(result.failure)) == (None, True)


@pytest.mark.slow
def test_it_ends_the_sweep_when_a_node_without_a_price_turns_up(ec2, home, tmp_path):
    (tmp_path / "study.yaml").write_text("num_ps: 0\nmax_cost: 5\n")
    process = start_cli("sweep", tmp_path / "study.yaml", "--", *script({"worker/0": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    ec2.client.delete_tags(Resources=ec2.ids("worker"), Tags=[{"Key": "launcher:hourly_cost"}])
    done = finish(process)
    assert (done.returncode, "because the price of a node is not known" in done.stderr) == (1, True)
    eventually(lambda: not ec2.instances())
