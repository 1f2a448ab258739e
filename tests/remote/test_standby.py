"""The `sh` that stays open, in each shell that a node may have under that name."""

import shutil
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.providers.local.provider import this_computer
from launcher.remote import standby

TRICKY = st.sampled_from([b"\0", b"7", b"%s", b"\\", b"\\000", b"'", b"-", b"\n", b"$(id)", b"\x81"])


@pytest.fixture(params=[name for name in ("dash", "bash --posix", "busybox sh") if shutil.which(name.split()[0])])
def sh(request, tmp_path):
    command = standby.COMMAND.replace("exec sh", f"exec {request.param}")
    with closing(this_computer(tmp_path).stream(command)) as stream:
        yield stream


def run(sh, command, stdin=b""):
    output = []
    done = standby.run(sh, command, stdin, output.append)
    return done.exit_code, b"".join(output), done.stderr


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(TRICKY | st.binary(max_size=4)).map(b"".join))
def test_any_bytes_go_there_and_back(sh, data):
    assert run(sh, "cat", data) == (0, data, "")


def test_commands_leave_no_trace_for_the_next(sh):
    assert run(sh, "cd /; left=over; printf out; echo 'it hurts' >&2; exit 7", b"unread" * 20000) == (
        7,
        b"out",
        "it hurts",
    )
    assert run(sh, "if (")[0] != 0
    assert run(sh, "exec true") == (0, b"", "")
    assert run(sh, 'cat; [ "$PWD" != / ] && echo "${left:-clean}"') == (0, b"clean\n", "")


def test_a_request_that_is_cut_short_does_nothing(sh, tmp_path, monkeypatch):
    write = sh.write
    monkeypatch.setattr(sh, "write", lambda request: (write(request.partition(b"; rest")[0]), sh.close_input()))
    assert run(sh, "touch begun; rest")[0] != 0
    assert not (tmp_path / "begun").exists()
