import difflib
from itertools import groupby
from pathlib import Path

import pytest

from launcher import SettingsError
from launcher.cli.commands.launch import settings_in_reading_order
from launcher.planning.load import load_settings
from launcher.providers.ec2.settings import Ec2Settings
from launcher.workloads.benchmark import BenchmarkSettings
from tests.helpers import REPOSITORY


def test_keywords_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "job.yaml"
    config.write_text("num_workers: 2\nnum-ps: 2\nmodel: vgg16\nami: from-file\n")
    monkeypatch.setenv("LAUNCHER_NUM_WORKERS", "3")
    monkeypatch.setenv("LAUNCHER_NUM_PS", "3")
    monkeypatch.setenv("AMI", "from-variable")
    settings = load_settings({"config": config, "num_workers": 4})
    assert (settings.run.num_workers, settings.run.num_ps, settings.of(BenchmarkSettings).model) == (4, 3, "vgg16")
    assert settings.of(Ec2Settings).ami == "from-variable"
    monkeypatch.setenv("LAUNCHER_AMI", "prefixed")
    assert load_settings({}).of(Ec2Settings).ami == "prefixed"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_values_take_their_settings_type(tmp_path, encoding):
    config = tmp_path / "job.yaml"
    config.write_text('run: 010\r\nnum_workers: "8"\r\ndown: yes\r\nzone:\r\nupload: [a:b, c:d]\r\n', encoding)
    settings = load_settings({"config": config})
    assert (settings.run.run, settings.run.num_workers, settings.of(Ec2Settings).zone) == ("010", 8, None)
    assert (settings.job.down, settings.job.upload) == (True, ("a:b", "c:d"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run: a\nnum_worker: 2\n", "line 2: there is no setting num_worker. Did you mean num_workers"),
        ("run: a\nrun: b\n", "line 2: run is given twice"),
        ("\nnum_workers: many\n", r"num_workers cannot be 'many' \(.*line 2\)"),
        ("run: {a: b}\n", "line 1: run must be a plain value"),
        ("- run\n", "must hold lines such as"),
        ("run: a\nmodel: [\n", "line 3: not valid YAML"),
        ("run: a\n\tmodel: b\n", "line 2: not valid YAML"),
        ("num_workers: 1\nnum-workers: 2\n", "line 2: num_workers is given twice, first in line 1"),
        ("tags:\n  a: 1\n  a: 2\n", "a key of tags is given twice"),
        ("run: a\nupload: " + "[" * 30_000, "line 2: nested deeper than 8 levels"),
        ("# " + "x" * 70_000, "larger than 64 KiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_settings({"config": tmp_path / "job.yaml"})


def test_an_endless_file_and_a_bomb_of_aliases_are_refused(tmp_path):
    with pytest.raises(SettingsError, match="larger than"):
        load_settings({"config": "/dev/zero"})
    levels = "".join(f", &a{level} [{f'*a{level - 1},' * 9}]" for level in range(1, 30))
    (tmp_path / "job.yaml").write_text(f"upload: [&a0 x{levels}]")
    with pytest.raises(SettingsError, match="line 1: upload must be a plain value"):
        load_settings({"config": tmp_path / "job.yaml"})


def test_all_wrong_values_are_reported_at_once(monkeypatch):
    monkeypatch.setenv("LAUNCHER_DEVICE", "tpu")
    with pytest.raises(SettingsError) as raised:
        load_settings({"num_workers": 0, "stall_timeout": "nan"})
    for expected in ("device cannot be 'tpu' ($LAUNCHER_DEVICE)", "num_workers cannot be 0", "stall_timeout"):
        assert expected in str(raised.value)


@pytest.mark.parametrize("run", ["*", "../x", "-x", "a b", "", "a\n", "x" * 65])
def test_run_names_are_safe_in_paths_and_filters(run):
    with pytest.raises(SettingsError, match="run cannot be"):
        load_settings({"run": run})


def test_benchmark_flags_that_are_settings_become_settings():
    words = "--model vgg16 -batch_size=8 --noxla --forward_only --use_fp16 --nocross_replica_sync --momentum 0.5"
    benchmark = load_settings({"workload_args": words, "xla": True}).of(BenchmarkSettings)
    assert (benchmark.model, benchmark.batch_size, benchmark.precision) == ("vgg16", 8, "fp16")
    assert (benchmark.xla, benchmark.forward_only) == (False, True)
    assert benchmark.workload_args == ("--nocross_replica_sync", "--momentum", "0.5")


def test_the_local_provider_runs_cnn_unless_given_a_checkout():
    assert load_settings({"provider": "local"}).job.workload == "cnn"
    assert load_settings({"provider": "local", "benchmarks_dir": Path("x")}).job.workload == "tf_cnn_benchmarks"
    assert load_settings({}).job.workload == "tf_cnn_benchmarks"


@pytest.mark.parametrize("hosts", ["a,b", []])
def test_naming_hosts_beats_a_weaker_provider(monkeypatch, hosts):
    monkeypatch.setenv("LAUNCHER_PROVIDER", "ec2")
    assert load_settings({"hosts": hosts}).run.provider == "hosts"
    assert load_settings({"hosts": hosts, "provider": "local"}).run.provider == "local"


def test_the_reference_page_matches_the_declarations():
    tables = ""
    for heading, settings in groupby(settings_in_reading_order(), lambda declared: declared.heading):
        tables += f"\n## {heading}\n\n| Setting | Meaning |\n|---|---|\n"
        tables += "".join(f"| `{declared.name}` | {declared.help} |\n" for declared in settings)
    page = (REPOSITORY / "docs/settings.md").read_text()
    written = page[page.index("\n## The run") :]
    changes = "\n".join(difflib.unified_diff(written.splitlines(), tables.splitlines(), n=1, lineterm=""))
    assert not changes, f"In docs/settings.md, change these lines:\n{changes}"
