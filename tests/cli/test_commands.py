import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import launcher
from tests.helpers import ENDLESS, cli, eventually, finish, job_of, job_processes, log_containing, script, start_cli


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num_worker=2", "Did you mean --num_workers?"),
        ("--num_w 2", "no flag --num_w"),
        ("--cross_replica_sync=false", "go after --"),
        ("--num-workers zero", "num_workers cannot be 'zero'"),
        ("--num_workers=900 --num_ps=101", "at most 1000 nodes"),
        ("--model", "expected one argument"),
        ("--config=/absent.yaml", "Cannot read the settings file"),
        ("stats", "Did you mean status?"),
        ("ami", "ami must be followed by build, list or delete"),
        ("export tecton", "Did you mean tekton?"),
        ("status -- x", "status takes nothing after --"),
        ("infer a --images=b", "IMAGES is given twice"),
        ("status a --run b", "RUN is given twice: a and b"),
        ("status --model=x", "status has no flag --model"),
        ("attach", "Name the run"),
        ("logs", "no logs of a run or job default"),
        ("history absent", "knows no run or job absent"),
        ("history --since=soon", "since cannot be"),
        ("logs absent", "no logs of a run or job absent"),
        ("logs ../*", "run cannot be"),
        ("cancel absent --provider=local", "no run absent"),
    ],
)
def test_wrong_input_exits_with_2_and_one_json_document(words, message):
    done = cli("--json", *words.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert json.loads(done.stdout)["failure"]["kind"] == "bad_settings"


def test_help_and_debug():
    text = cli("--help").stdout
    assert text.index("terminate") < text.index("--num_workers") < text.index("--stall_timeout")
    assert "--include_untagged" in cli("terminate", "--help").stdout
    assert "Traceback" in cli("--debug", "--num_workers=0").stderr


@pytest.mark.slow
def test_piped_output_is_plain_lines(ec2):
    tasks = {
        "worker/0": [["say", "\x1b]0;title\x07\x1b[31mred [bold]text"], ["steps"], ["total"]],
        "worker/1": [["say", "only in the log"], ["say", "OSError: worth seeing"], ["steps"], ["total"]],
    }
    done = cli("launch", "--num-workers", "2", "--", *script(tasks))
    assert done.returncode == 0
    assert not {"\x1b", "\x07", "\r"} & set(done.stdout + done.stderr)
    lines = done.stderr.splitlines()
    assert {"worker/0 | red [bold]text", "worker/1 | OSError: worth seeing"} <= set(lines)
    assert "worker/1 | only in the log" not in lines
    assert sum(line.startswith("  tail -f ") for line in lines) == 3
    assert lines[-2:-1] == ["Still running and billing in us-east-1: 3 nodes of run default."]
    summary = [line.split() for line in done.stdout.splitlines()]
    for row in (["images/sec", "201.00", "for", "the", "whole", "cluster"], ["worker/1", "101.00"], ["attempts", "1"]):
        assert row in summary

    assert "succeeded, 201.00 images/sec" in cli("status", "default").stdout
    launcher.terminate(run="default")
    assert "\nonly in the log\n" in cli("logs", "default", "--task", "worker/1").stdout
    assert "Its tasks: worker/0, worker/1, ps/0" in cli("logs", "default", "--task=ps/7").stderr


def test_a_terminal_gets_a_progress_line(local, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    slow_start = {"ps/0": [["sleep", 1], ["serve"]]}  # Long enough for the line to be drawn.
    process = start_cli("--", *script(slow_start), stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(screen, 65536):
            shown += data
    os.close(screen)
    assert finish(process).returncode == 0
    assert b"0/2" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")  # The cursor is back.


def test_json_is_the_record_also_when_the_job_fails(local, home):
    bad_flag = [["say", "FATAL Flags parsing error: no"], ["exit", 1]]
    done = cli("--json", "--quiet", "--", *script({"ps/0": bad_flag}))
    result = json.loads(done.stdout)
    assert (done.returncode, result["format"], result["status"], result["images_per_sec"]) == (1, 1, "failed", None)
    assert result == json.loads((home / "runs/default" / result["job"] / "result.json").read_text())
    assert done.stderr == "Error: ps/0 refused its flags.\n  | FATAL Flags parsing error: no\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_stops_the_tasks_and_says_what_still_runs(ec2, home, number):
    process = start_cli("--json", "--", *script({"worker/0": ENDLESS}), start_new_session=True)
    log = log_containing(home, "worker/0", "images/sec")
    os.killpg(process.pid, number)
    done = finish(process)
    assert (done.returncode, json.loads(done.stdout)["status"]) == (130, "interrupted")
    assert not job_processes(job_of(log))
    assert "billing in us-east-1: 2 nodes" in done.stderr
    assert done.stderr.endswith("terminate --run=default\n")
    assert len(ec2.instances()) == 2


def test_ctrl_c_as_a_command_ends_prints_no_traceback():
    program = "import os, signal; from launcher.cli.main import main; main(); os.kill(os.getpid(), signal.SIGINT)"
    done = subprocess.run([sys.executable, "-c", program, "plan", "--provider=local"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (-signal.SIGINT, False)


@pytest.mark.slow
def test_a_closed_terminal_leaks_nothing(ec2, home):
    slow = {"worker/0": [["steps", 20, 0.1], ["total"]]}
    process = start_cli("--down", "--", *script(slow), stderr=subprocess.STDOUT)
    log = log_containing(home, "worker/0", "images/sec")
    process.stdout.close()
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 0
    assert "total images/sec" in log.read_text()
    assert not ec2.instances()


@pytest.mark.slow
def test_a_reader_that_pauses_holds_nothing_up(ec2, home):
    chatty = {"worker/0": [["bytes", "a line of output\n", 50_000], ["steps"], ["total"]]}
    process = start_cli("--down", "--", *script(chatty))
    log_containing(home, "worker/0", "total images/sec")
    eventually(lambda: len(ec2.instances("terminated")) == 2)
    done = finish(process)
    assert (done.returncode, "too fast to show" in done.stderr) == (0, True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_line_of_100_mb_with_any_bytes_takes_little_memory(anywhere, home):
    def peak_mb(*words):
        program = "from launcher.cli.main import main; assert not main(); print(open('/proc/self/status').read())"
        done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, check=True)
        assert b"\x1b" not in done.stderr
        return int(re.search(rb"VmHWM:\s+(\d+)", done.stdout[-5000:])[1]) / 1000

    piece = "\xff\x1b[2Jabc\x1b]0;".ljust(100, "x")
    assert peak_mb("--", *script({"worker/0": [["bytes", piece, 10**6], ["steps"], ["total"]]})) < 160
    assert peak_mb("logs", "default") < 80
    log = log_containing(home, "worker/0", "total images/sec")
    assert piece.encode("latin1") * 10**6 + b"Running warm up" in log.read_bytes()


def test_logs_follows_a_live_job(local, home):
    job = launcher.Cluster().start(workload_args=script({"worker/0": [["steps", 20, 0.1], ["total"]]}))
    log = log_containing(home, "worker/0", "images/sec")
    followed = cli("logs", "default", "--follow").stdout
    job.wait()
    assert followed == log.read_text()


def test_status_without_an_aws_account_says_what_it_did_not_search(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    done = cli("status")
    assert (done.returncode, done.stdout) == (0, "There are no runs on this computer.\n")
    assert "EC2 was not searched" in done.stderr


def test_a_home_that_cannot_be_written_is_named(local, tmp_path):
    (tmp_path / "file").touch()
    done = cli(env={**os.environ, "LAUNCHER_HOME": str(tmp_path / "file")})
    assert done.returncode == 2
    assert "set LAUNCHER_HOME" in done.stderr
