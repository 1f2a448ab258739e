"""A run keeps the deadline from `max_hours` until a launch changes it."""

import time

import pytest

import launcher
from tests.helpers import ENDLESS, cli, eventually, finish, log_containing, script, start_cli

TAG = "launcher:deadline"


def limits_file(ec2, node):
    return ec2.home(node) / f".launcher-node/v1/{node}/limits"


def deadlines(ec2):
    """Return what the tags and the running nodes themselves say. They agree if there is one value."""
    tagged = {int(instance["Tags"][TAG]) for instance in ec2.instances("running", "stopped")}
    files = (limits_file(ec2, instance["InstanceId"]) for instance in ec2.instances("running"))
    return tagged | {int(path.read_text().split()[3]) for path in files}


def stop(ec2, node):
    ec2.client.stop_instances(InstanceIds=[node])
    eventually(lambda: ec2.instances("stopped"))


def test_later_launches_keep_it_until_one_changes_or_lifts_it(ec2, capsys):
    began = time.time()
    launcher.Cluster(num_ps=0, max_hours=1).up()
    (deadline,) = deadlines(ec2)
    assert began + 3600 <= deadline <= time.time() + 3601
    launcher.Cluster().up()
    assert (len(ec2.instances()), deadlines(ec2)) == (2, {deadline})
    assert "The run keeps its deadline" in capsys.readouterr().err

    stop(ec2, ec2.ids("ps")[0])
    launcher.Cluster(num_ps=0, max_hours=2).up()
    (later,) = deadlines(ec2)
    assert later >= deadline + 3600
    launcher.Cluster().up()
    assert (len(ec2.instances()), deadlines(ec2)) == (2, {later})
    launcher.Cluster(num_ps=0, max_hours=0).up()
    assert deadlines(ec2) == {0}


def test_one_that_has_passed_or_is_about_to_refuses_a_launch_before_any_node_starts(ec2):
    launcher.Cluster(num_ps=0, max_hours=1).up()
    (node,) = ec2.ids("worker")
    stop(ec2, node)
    for seconds, when in [(120, "is under 5 minutes away"), (-1, "has passed")]:
        ec2.client.create_tags(Resources=[node], Tags=[{"Key": TAG, "Value": str(int(time.time()) + seconds)}])
        with pytest.raises(launcher.SettingsError, match=f"{when}.\n.*--max_hours=0"):
            launcher.launch()
    assert (ec2.calls("StartInstances"), len(ec2.calls("RunInstances"))) == ([], 1)
    assert launcher.plan(max_hours=0).reused[0].id == node


def test_a_node_from_a_release_without_the_tag_keeps_its_own(ec2):
    launcher.Cluster(num_ps=0, max_hours=1).up()
    (deadline,) = deadlines(ec2)
    ec2.client.delete_tags(Resources=ec2.ids("worker"), Tags=[{"Key": TAG}])
    launcher.Cluster().up()
    assert (len(ec2.instances()), deadlines(ec2)) == (2, {deadline})


@pytest.mark.slow
def test_a_replacement_gets_it_also_after_attach(ec2, home):
    launcher.Cluster(num_ps=0, spot=True, max_hours=1).up()
    (deadline,) = deadlines(ec2)
    process = start_cli("--num_ps=0", "--spot", "--", *script({"worker/0": ENDLESS}))
    log = log_containing(home, "worker/0", "images/sec")
    process.kill()
    finish(process)
    process = start_cli("attach", "default")
    for line in process.stderr:
        if "Attempt 1" in line:
            break
    ec2.control("end", instance=ec2.ids("worker")[0], reason="Server.SpotInstanceTermination")
    assert log_containing(home, "worker/0", "images/sec", attempt=2).parents[2] == log.parents[2]
    assert deadlines(ec2) == {deadline}
    cli("cancel", "default")
    finish(process)


def test_the_plan_says_what_becomes_of_a_spot_nodes_output(ec2, capsys):
    launcher.plan(spot=True)
    assert "one with unfetched output stays up and bills until you attach or terminate" in capsys.readouterr().err
    launcher.plan(spot=True, max_hours=1)
    assert "output that is not fetched within 10 minutes is lost" in capsys.readouterr().err
