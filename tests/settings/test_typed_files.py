"""A settings file as people type it is read as they meant it, or refused with its line."""

import pytest

import launcher
from launcher.planning.load import load_settings


def load(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    return load_settings({"config": tmp_path / "job.yaml"}).values()


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("num_workers: 2\t# two\n\t# a comment\n\t\nrun: a\t\n", "num_workers", 2),
        ('command: echo "it\'s" # a note', "command", 'echo "it\'s"'),
        ("num_workers:\t2", "num_workers", 2),
        ("command: '! false'", "command", "! false"),
        ("run: !!str 010", "run", "010"),
        ("num_workers: &size 2\nnum_ps: *size", "num_ps", 2),
        ("max_hourly_cost: 1.006", "max_hourly_cost", 1.006),
        ("max_hourly_cost: null", "max_hourly_cost", None),
        ("ami:", "ami", None),
        ("env: {A: ''}", "env", (("A", ""),)),
    ],
)
def test_it_is_read(tmp_path, text, name, value):
    assert load(tmp_path, text)[name] == value


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("env:\n  PW: !s3cret", "line 2: YAML takes a leading ! .* Quote"),
        ("command: ! false; echo done", "line 1: YAML takes a leading ! .* Quote"),
        ("env:\n  PW: &s3cret", "line 2: YAML takes a leading & .* Quote"),
        ("env:\n  PW: #s3cret", "PW in env has no value"),
        ('command: echo "a #1" b', "line 1: YAML takes this # for a comment.* Quote"),
        ("command: |\t# why\n  true", "line 1: not valid YAML.* no tab"),
        ("download: *.pt", "line 1: not valid YAML.* Quote"),
        ("command: echo rate: 7", "line 1: not valid YAML.* Quote"),
        ("env:\n\tA: b", "line 2: not valid YAML: a tab cannot indent"),
        ("num_batches: 1.000", "line 1\\): it is ambiguous, as it may be a decimal or mean 1000"),
        ("num_batches: 1,500", "ambiguous"),
        ("max_hourly_cost: 1.000", "ambiguous"),
        ("batch_sizes: 1,024", "ambiguous"),
        ("max_hourly_cost:", "line 1: max_hourly_cost is blank"),
        ("max_hours:  # 4", "line 1: max_hours is blank"),
    ],
)
def test_it_is_refused(tmp_path, text, why):
    with pytest.raises(launcher.SettingsError, match=why) as raised:
        load(tmp_path, text)
    assert "s3cret" not in str(raised.value)
