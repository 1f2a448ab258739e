"""One instance under real cloud-init, systemd and sshd. The last test powers it off, and boots it once more."""

import pytest

from tests.helpers import eventually
from tests.real_boot.commands import PATIENCE_SECONDS, abandon, cli, ssh

pytestmark = pytest.mark.timeout(2 * PATIENCE_SECONDS)
SAVES_WHEN_STOPPED = "trap 'echo saved at step $((6 * 7)); exit 0' TERM; sleep 9999 & wait"
"""As trainers do that save a checkpoint on SIGTERM."""


@pytest.fixture(scope="module")
def first_launch(guests):
    return cli("--command=echo ran under $(cat /proc/1/comm)")


@pytest.fixture(scope="module")
def node(guests, first_launch):
    (node,) = guests.ids("worker")
    return node


def await_console(guests, node, text):
    eventually(lambda: text in guests.console(node), PATIENCE_SECONDS)


def test_the_user_data_vouches_for_the_first_login_and_arms_the_switch(guests, first_launch, node):
    assert "ran under systemd" in first_launch  # The console is hidden, so only the token can have vouched.
    switch = ssh(guests, "systemctl show launcher-idle-switch --property=ActiveState,NRestarts,ExecStart")
    assert {"ActiveState=active", "NRestarts=0"} < set(switch.splitlines()) and f"{node} 1800 0 on-demand" in switch
    await_console(guests, node, "finished at")
    assert ssh(guests, "cat /run/cloud-init/result.json").count('"errors": []') == 1


def test_another_computer_finds_the_host_key_in_the_console(guests, node, monkeypatch, tmp_path):
    await_console(guests, node, "END SSH HOST KEY KEYS")
    guests.configure(console_key=True)
    monkeypatch.setenv("LAUNCHER_HOME", str(tmp_path))
    asked = len(guests.calls("GetConsoleOutput"))
    assert f"this is {node}" in cli("--host_keys=strict", "--command=echo this is $(uname -n)")
    assert len(guests.calls("GetConsoleOutput")) > asked


def test_no_automatic_upgrade_can_start(guests, node):
    timers = ["apt-daily.timer", "apt-daily-upgrade.timer"]
    assert set(timers) < set(ssh(guests, "ls /etc/systemd/system/timers.target.wants").split())
    assert ssh(guests, f"systemctl is-active fstrim.timer {' '.join(timers)}").split() == ["active", *["inactive"] * 2]
    # An upgrade of apt by the user's own set-up does this.
    restart = f"sudo systemctl daemon-reload; sudo systemctl restart {' '.join(timers)}"
    assert "active" not in ssh(guests, f"{restart}; systemctl is-active {' '.join(timers)} || :").split()


def test_a_task_outlives_the_last_logout(guests, node):
    bystander = ssh(guests, "setsid nohup sleep 9999 >/dev/null 2>&1 & echo $!").strip()
    # logind waits 10 s before it ends what a user who does not linger has left.
    command = f"""
        touch /dev/shm/batch
        while [ -n "$(loginctl list-sessions --no-legend)" ]; do sleep 2; done
        sleep 15
        [ -d /proc/{bystander} ] && echo the bystander lives || echo the bystander was killed
        ls /dev/shm/batch
        echo the logins have ended | sudo tee /dev/console
    """
    abandon(command)
    await_console(guests, node, "the logins have ended")
    assert "succeeded" in cli("attach", "default")
    assert "the bystander was killed" in cli("logs", "default")


def test_a_task_outlives_a_child_that_runs_out_of_memory(node):
    # With a limit on the task's own scope, because a whole machine that runs out of memory thrashes for minutes.
    command = """
        systemctl --user set-property --runtime "$(basename "$(cat /proc/self/cgroup)")" MemoryMax=100M
        choom -n 1000 -- tail /dev/zero || echo the child ended with $?
        sleep 10
    """
    assert "the child ended with 137" in cli(f"--command={command}")


def test_stacks_are_taken_without_sudo_under_ubuntus_ptrace_rules(guests, node, tmp_path):
    ssh(guests, "echo 1 | sudo tee /proc/sys/kernel/yama/ptrace_scope")
    program = "import time\ndef load_batch():\n    print('up')\n    time.sleep(9999)\nload_batch()\n"
    (tmp_path / "train.py").write_text(program)
    # The last rank keeps the hook out, which shows that the rules are in force.
    command = "RANK=0 python3 train.py & RANK=1 PYTHONPATH=. python3 train.py & RANK=2 python3 -I -u train.py"
    shown = cli(f"--upload={tmp_path / 'train.py'}", f"--command={command}", "--stall_timeout=30", exit_code=1)
    assert "rank 0 of worker/0 and rank 1 of worker/0 are in load_batch (train.py:4)" in shown
    assert "rank 2 of worker/0 could not be read (its Python did not load the launcher's hook" in shown


def test_an_idle_node_powers_off_and_starts_again_with_its_logs_and_its_switch(guests, node):
    abandon(SAVES_WHEN_STOPPED, "--idle_minutes=1")
    eventually(lambda: guests.instances("stopped"), PATIENCE_SECONDS)
    assert "reboot: Power down" in guests.console(node)
    shown = cli("attach", "default", exit_code=1)
    assert "saved at step 42" in shown and "--idle_minutes" in shown

    # The second boot has armed the switch too. This time, a launcher watches the power-off.
    shown = cli("--max_hours=0.03", f"--command={SAVES_WHEN_STOPPED}", exit_code=3)
    assert "passed --max_hours" in shown and "Attempt 2" not in shown
    eventually(lambda: guests.instances("stopped"), PATIENCE_SECONDS)
