"""A sweep whose cell succeeded without the download that was asked for."""

import json

import pytest

import launcher
from tests.helpers import cli


def jobs(home):
    return {path.name for path in home.glob("runs/*/2*")}


def test_it_stops_with_exit_code_3_and_goes_on_without_repeating_the_cell(home, tmp_path):
    commands = ["echo 1 >model.pt", "echo 2 >modle.pt"]
    file = tmp_path / "study.yaml"
    file.write_text(json.dumps({"provider": "local", "download": "modle.pt", "command": commands}))
    done = cli("sweep", file, "--json")
    assert (done.returncode, [result["status"] for result in json.loads(done.stdout)]) == (3, ["succeeded", "planned"])
    assert "Output is missing for 1 cell" in done.stderr
    assert "modle.pt" in done.stderr.partition("Output is missing")[2]
    assert done.stderr.count("Look for it with") == 1
    (first,) = jobs(home)

    done = cli("sweep", file, "--json")
    assert (done.returncode, "Output is missing for 1 cell" in done.stderr) == (3, True)
    (second,) = jobs(home) - {first}
    assert [result["job"] for result in json.loads(done.stdout)] == [first, second]


def test_the_hint_is_also_given_for_nodes_that_were_there_before(home):
    launcher.launch(provider="local", run="mine", command="true")
    with pytest.raises(launcher.CloudError) as raised:
        launcher.sweep({"provider": "local", "run": "mine", "download": "model.pt", "command": "true"})
    assert str(raised.value).count("Look for it with") == 1


@pytest.mark.slow
def test_retry_failed_runs_such_a_cell_again(home, tmp_path):
    study = {"provider": "local", "download": "model.pt", "command": f"cp {tmp_path}/weights model.pt || true"}
    with pytest.raises(launcher.CloudError, match=r"model\.pt"):
        launcher.sweep(study)
    (tmp_path / "weights").write_text("1")
    (result,) = launcher.sweep(study, retry_failed=True)
    assert (result.status, len(result.downloads), len(jobs(home))) == ("succeeded", 1, 2)
