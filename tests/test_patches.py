import difflib
import pickle
import subprocess

import pytest
from launcher.bundled.patches import fix

from tests.helpers import cli, make_checkout
from tests.rigs.simulated_ec2 import upstream_program

BROKEN = "def unique(names):\n  return set(names.copy())\n"


def run_fixed(source):
    fixed, rules = fix(source.encode(), "x.py")
    assert rules
    assert fix(fixed, "x.py") == (fixed, [])
    names = {}
    exec(fixed, names)
    return names


def test_copy_is_not_called():
    assert run_fixed(BROKEN)["unique"](("a", "a")) == {"a"}  # Like a Python 2 list, a tuple has no copy().


def test_xrange_becomes_range_but_text_stays():
    names = run_fixed("text = 'é xrange(3)'; total = sum(xrange(4))  # xrange\n")
    assert (names["text"], names["total"]) == ("é xrange(3)", 6)


def test_dict_views_can_be_indexed():
    source = (
        "table = {'a': {'b': 1}}\nfirst = table.values()[0].keys()[0]\n"
        "def pick(n):\n  items = table.items()\n  def inner():\n    return items[n]\n  return inner()\n"
    )
    names = run_fixed(source)
    assert (names["first"], names["pick"](0)) == ("b", ("a", {"b": 1}))


@pytest.mark.parametrize("opening", ["open(path, 'r')", "open(path)"])
def test_a_python_2_pickle_loads_with_text_keys(tmp_path, opening):
    (tmp_path / "batch").write_bytes(b"\x80\x02}U\x04dataU\x01\xffs.")
    with pytest.raises(UnicodeDecodeError):
        pickle.loads((tmp_path / "batch").read_bytes())
    source = f"import cPickle\ndef read(path):\n  with {opening} as f:\n    return cPickle.load(f)\n"
    assert run_fixed(source)["read"](tmp_path / "batch") == {"data": "\xff"}


@pytest.mark.parametrize(
    "source",
    [
        "from six.moves import xrange\nxrange(3)\n",
        "try:\n  xrange\nexcept NameError:\n  xrange = range\n",
        "env = os.environ.copy()\nfor value in env.values(): pass\n",
        "with open(p, 'rb') as f:\n  pickle.load(f)\n",
        "print 'nothing here is a reason to parse it'\n",
    ],
)
def test_sound_code_is_left_alone(source):
    assert fix(source.encode(), "x.py") == (source.encode(), [])


def test_line_endings_and_byte_order_mark_survive():
    assert (
        fix(b"\xef\xbb\xbfa = xrange(1)\r\nb = xrange(2)\r\n", "x.py")[0]
        == b"\xef\xbb\xbfa = range(1)\r\nb = range(2)\r\n"
    )


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_the_command_leaves_nothing_in_the_current_folder(tmp_path):
    folder = make_checkout(tmp_path / "checkout")
    (folder / "variable_mgr.py").write_text(BROKEN)
    (here := tmp_path / "here").mkdir()
    assert "patched" in cli("patch", folder, cwd=here).stdout
    assert list(here.iterdir()) == []


def test_the_command_keeps_originals_and_twice_is_once(tmp_path):
    folder = make_checkout(tmp_path / "it's a checkout")
    untouched = snapshot(folder)
    assert "already compatible" in cli("patch", tmp_path / "it's a checkout").stdout
    assert snapshot(folder) == untouched

    (folder / "variable_mgr.py").write_text(BROKEN)
    (folder / "variable_mgr.py").chmod(0o750)
    (folder / "models").mkdir()
    (folder / "models/vgg.py").write_text("xrange(1)\n")
    assert "patched models/vgg.py (xrange), variable_mgr.py (list.copy())" in cli("patch", folder).stdout
    assert (folder / "variable_mgr.py.orig").read_text() == BROKEN
    assert (folder / "variable_mgr.py").stat().st_mode & 0o777 == 0o750
    once = snapshot(folder)
    assert "already compatible" in cli("patch", folder).stdout
    assert snapshot(folder) == once

    (folder / "variable_mgr.py").write_text(f"# newer\n{BROKEN}")
    assert cli("patch", folder).returncode == 0
    assert {path.read_text() for path in folder.glob("variable_mgr.py.orig*")} == {BROKEN, f"# newer\n{BROKEN}"}


def test_a_file_that_does_not_compile_is_reported_and_left(tmp_path):
    folder = make_checkout(tmp_path)
    (folder / "variable_mgr.py").write_text(f"{BROKEN}print 'old'\n")
    before = snapshot(folder)
    done = cli("patch", tmp_path)
    assert done.returncode == 1
    assert "could not patch variable_mgr.py, which Python 3 cannot compile (line 3" in done.stdout
    assert snapshot(folder) == before


def test_a_wrong_folder_is_refused(tmp_path):
    done = cli("patch", tmp_path)
    assert done.returncode == 2
    assert "no checkout of tensorflow/benchmarks" in done.stderr


@pytest.mark.upstream
@pytest.mark.parametrize(
    ("revision", "expected"),
    [("82dd053", {"variable_mgr.py": 1, "preprocessing.py": 1, "datasets.py": 2}), ("8fb7907", {})],
)
def test_lines_changed_in_upstream(tmp_path, revision, expected):
    git = ["git", "-c", "safe.directory=*", "-C", upstream_program().parents[1]]
    archive = subprocess.run([*git, "archive", revision, "scripts/tf_cnn_benchmarks"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"TF_BENCHMARKS_DIR has no revision {revision}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    assert cli("patch", tmp_path).returncode == 0
    changed = {}
    for original in tmp_path.rglob("*.orig"):
        old, new = (path.read_text().splitlines() for path in (original, original.with_suffix("")))
        changed[original.stem] = sum(line.startswith("+ ") for line in difflib.ndiff(old, new))
    assert changed == expected
