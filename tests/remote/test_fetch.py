"""A fetched file is whole, or it is not there."""

import errno
import os
import shutil
import time

import pytest

from launcher.errors import NodeError
from launcher.providers.local.provider import this_computer
from launcher.remote import files
from tests.helpers import install_program, write
from tests.rigs.engines import PARTS

TAR = shutil.which("tar")
NEW = b"new " * 5000


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Fetches out/model over an earlier copy, with a shell script in place of the node's tar."""
    for folder, content in {"node": NEW, "here": b"good"}.items():
        (tmp_path / folder / "out").mkdir(parents=True)
        (tmp_path / folder / "out/model").write_bytes(content)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def run(tar=f'{TAR} "$@"'):
        install_program(tmp_path / "bin", "tar", f'[ "$1" != --help ] || exec {TAR} --help\n{tar}')
        files.fetch(this_computer(tmp_path / "node"), "out", tmp_path / "here")

    return run


def fetched(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / "here").rglob("*") if path.is_file()}


@pytest.mark.parametrize("exit_code", [0, 137])
@pytest.mark.parametrize("size", [100, 512, 9000])
def test_a_transfer_that_is_cut_short_leaves_the_earlier_copy(fetch, tmp_path, size, exit_code):
    with pytest.raises(NodeError, match="Could not read out"):
        fetch(f'{TAR} "$@" | head -c {size}; exit {exit_code}')
    assert fetched(tmp_path) == {"model": b"good"}


def test_a_transfer_that_ends_between_two_files_is_an_error(fetch, tmp_path):
    (tmp_path / "node/out/other").write_bytes(NEW)
    with pytest.raises(NodeError, match="cut short"):
        fetch(f"{TAR} -cf - out/model out/other | head -c {512 + 40 * 512}")
    assert fetched(tmp_path) == {"model": NEW}


def test_a_file_that_shrinks_while_it_is_read_costs_no_other(fetch, tmp_path):
    out = tmp_path / "node/out"
    (out / "model").write_bytes(NEW * 200)
    (out / "a\\b\nc").write_bytes(b"odd")
    (out / "link").symlink_to("a\\b\nc")
    # The pipe is full, so tar is in the middle of the model when that is emptied.
    shrink = "{ dd bs=512 count=100 2>/dev/null; : >out/model; cat; }"
    with pytest.raises(NodeError, match="Could not read out"):
        fetch(f'{TAR} "$@" | {shrink}; exit 1')
    assert fetched(tmp_path) == {"model": b"good", "a\\b\nc": b"odd", "link": b"odd"}


def test_a_full_disk_here_leaves_the_earlier_copy(fetch, tmp_path, monkeypatch):
    def fill_up(source, copy, *_):
        copy.write(source.read(10))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", fill_up)
    with pytest.raises(OSError, match="No space"):
        fetch()
    assert fetched(tmp_path) == {"model": b"good"}


@pytest.mark.parametrize("programs", [[], ["find", "stat", "sh"]], ids=["the system's", "BusyBox"])
def test_a_file_has_changed_if_it_was_written_or_moved_even_just_after_the_mark(tmp_path, monkeypatch, programs):
    if programs and not (PARTS / "bin/busybox").exists():
        pytest.skip("scripts/test --all installs BusyBox, as root")
    for name in programs:
        install_program(tmp_path / "bin", name, f'exec {PARTS}/bin/busybox {name} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    for names in (["out/earlier", "moved"], ["mark"], ["out/new", "out/two\nlines"]):
        write(tmp_path, dict.fromkeys(names, ""))
        time.sleep(0.02)  # A file's time goes by the kernel's ticks.
    (tmp_path / "moved").rename(tmp_path / "out/moved")

    changes = files.changes(this_computer(tmp_path), "out", "mark")

    assert sorted(changes.files) == ["out/moved", "out/new", "out/two\nlines"]
