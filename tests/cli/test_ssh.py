import fcntl
import json
import os
import secrets
import select
import signal
import struct
import subprocess
import sys
import termios

import psutil
import pytest

import launcher
from tests.helpers import cli, eventually, finish, start_cli
from tests.rigs.workstations import start_workstations


@pytest.fixture
def run(anywhere):
    launcher.Cluster(run="r").up()


def sleepers(seconds):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", seconds]]


def test_a_command_on_all_nodes_has_prefixes_and_the_first_failure(run):
    done = cli("ssh", "r", "--", "echo out; printf err >&2; cat; exit 7")
    assert sorted(done.stdout.splitlines()) == ["ps/0 | out", "worker/0 | out"]
    assert (sorted(done.stderr.splitlines()), done.returncode) == (["ps/0 | err", "worker/0 | err"], 7)


def test_bytes_pass_through_one_node_unchanged(run):
    data = secrets.token_bytes(3_000_000)
    words = ["ssh", "r", "--quiet", "worker/0", "--", "sh", "-c", 'cat; printf "$0" >&2', "a  'b'"]
    process = start_cli(*words, stdin=subprocess.PIPE, text=False)
    assert (*process.communicate(data, timeout=120), process.returncode) == (data, b"a  'b'", 0)


@pytest.mark.slow
def test_json_is_one_document_and_background_work_stays(ec2, monkeypatch):
    (machine,) = start_workstations(ec2, monkeypatch, 1)
    launcher.Cluster(run="r", hosts=str(machine)).up()
    seconds = f"60.{secrets.randbelow(10**9)}"
    command = f"sleep {seconds} >/dev/null 2>&1 & echo out; echo err >&2; sh -c 'kill -9 $$' 2>/dev/null"
    done = cli("ssh", "--run=r", "ps/0", "--json", "--", command)
    ((node, exit_code, output),) = [row.values() for row in json.loads(done.stdout)]
    assert (node, exit_code, output[:8], done.returncode) == ("ps/0", 137, "out\nerr\n", 137)
    assert len(sleepers(seconds)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("anywhere", "number"), [("local", signal.SIGINT), ("ec2", signal.SIGKILL)], indirect=["anywhere"]
)
def test_output_is_live_and_the_command_does_not_outlive_the_launcher(run, number):
    seconds = f"60.{secrets.randbelow(10**9)}"
    command = f"trap '' TERM; setsid sleep {seconds} & env -i sleep {seconds} & echo begun; while :; do sleep 1; done"
    process = start_cli("ssh", "r", "--", command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert sorted(process.stdout.readline() for _ in range(2)) == ["ps/0 | begun\n", "worker/0 | begun\n"]
    eventually(lambda: len(sleepers(seconds)) == 4)
    process.send_signal(number)
    done = finish(process)
    if number == signal.SIGINT:
        assert (done.returncode, sleepers(seconds)) == (130, [])
    eventually(lambda: not sleepers(seconds), 20)


@pytest.mark.slow
def test_a_reader_that_leaves_ends_the_command(local):
    launcher.Cluster(run="r").up()
    process = start_cli("ssh", "r", "--", "yes")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(60), "Error" in process.stderr.read()) == (141, False)


@pytest.mark.slow
# Without root, sshd cannot hand over a pty.
@pytest.mark.parametrize("anywhere", ["local", pytest.param("ec2", marks=pytest.mark.namespaces)], indirect=True)
def test_a_shell_has_a_terminal_that_is_resized_and_restored(run, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/sh")
    ours, theirs = os.openpty()
    before, screen = termios.tcgetattr(theirs), bytearray()

    def resize(lines, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def shows(text, typed=""):
        os.write(ours, typed.encode())
        while select.select([ours], [], [], 0.1)[0]:
            screen.extend(os.read(ours, 4096))
        return text.encode() in screen

    resize(31, 101)
    with subprocess.Popen(
        [sys.executable, "-m", "launcher", "ssh", "r"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: (fcntl.ioctl(0, termios.TIOCSCTTY, 0), signal.signal(signal.SIGINT, signal.SIG_DFL)),
    ) as process:
        try:
            eventually(lambda: termios.tcgetattr(theirs) != before)
            eventually(lambda: shows("31 101", "stty size\n"))
            resize(40, 120)
            eventually(lambda: shows("40 120", "stty size\n"))
            os.write(ours, b"sh -c 'echo a$0; exec sleep 600' sleep\n")
            eventually(lambda: shows("asleep"))
            os.write(ours, b"\x03")
            eventually(lambda: shows("awake", "echo a'wake'\n"))
            os.write(ours, b"exit 5\n")
            assert (process.wait(60), termios.tcgetattr(theirs)) == (5, before)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_mistakes_are_explained(local):
    launcher.Cluster(run="r").up()
    for words, message in {
        ("r", "worker/7", "--", "true"): "Run r has no node worker/7. Did you mean worker/0? It has ps/0, worker/0.",
        ("r",): "A shell needs a terminal",
        ("r", "worker/0", "ls", "-l"): "unexpected argument ls. A command goes after --",
        ("other", "--", "true"): "You have no run other",
    }.items():
        done = cli("ssh", *words)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_stopped_node_is_never_passed_over_in_silence(ec2):
    launcher.Cluster(run="r").up()
    ec2.client.stop_instances(InstanceIds=ec2.ids("ps"))
    eventually(lambda: ec2.instances("stopped"))
    for words, output in {("ps/0",): "", (): "worker/0 | here\n"}.items():
        done = cli("ssh", "r", *words, "--", "echo here")
        assert (done.returncode, done.stdout) == (3, output)
        assert "ps/0 is stopped.\nA launch with --run=r starts" in done.stderr
