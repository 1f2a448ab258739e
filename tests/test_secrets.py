"""Credentials in URLs and the values of --env reach the tasks, and nothing that is stored or shown."""

import json
import re

import pytest

import launcher
from launcher.settings.masking import mask, masked_names
from tests.helpers import cli, eventually, finish, job_of, job_processes, kill_at_once, log_containing, start_cli

TOKEN, VALUE = "ghp_0123456789abcdef", "hf_it's-a-secret"
URL = f"https://me:{TOKEN}@example.com/r.git"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"git clone {URL} && make", "git clone https://***@example.com/r.git && make"),
        (f"pip install git+https://{TOKEN}@h/r@v1", "pip install git+https://***@h/r@v1"),
        ("https://a@b.org:p@ss@h/x https://k:ab/cd@h", "https://***@h/x https://***@h"),
        ("redis://:pa$$word@h:6379 https://u:'p#s'@h", "redis://***@h:6379 https://***@h"),
        ("curl 'https://h/f?v=2&X-Amz-Signature=abc&token=d'", "curl 'https://h/f?v=2&X-Amz-Signature=***&token=***'"),
    ],
)
def test_credentials_in_urls_are_masked(text, masked):
    assert (mask(text), mask(masked), masked_names({"setup": [masked]})) == (masked, masked, ["setup"])


@pytest.mark.parametrize(
    "text",
    [
        'https://$TOKEN@h/r https://me:${TOKEN}@h/r https://me:"$TOKEN"@h https://h/f?token=$TOKEN',
        "ssh://git@h/r git@h:r https://h:8080/@scope/p git+https://h/r@v1 docker://image:tag@sha256:ab",
        "train --steps=1000 --debug=1 --backend tensorflow --data /mnt/imagenet --fast=false",
    ],
)
def test_ordinary_text_stays_as_it_is(text):
    env = {"DEBUG": "1", "N": "1000", "BACKEND": "tensorflow", "DATA": "/mnt/imagenet", "USE_AUTH": "false", "E": ""}
    assert (mask(text, list(env.items())), masked_names({"command": text})) == (text, [])


def test_values_of_env_are_masked_once_and_stay_apart():
    first, second = (mask(f"run -p{value}", [("API_KEY", value), ("PASS", "API_KEY")]) for value in (TOKEN, VALUE))
    assert re.fullmatch(r"run -p<API_KEY#\w{4}>", first)
    assert first != second
    assert mask(first, [("PASS", "API_KEY")]) == first


def test_a_job_gets_its_secrets_and_no_record_or_message_does(local, home, tmp_path):
    seen = tmp_path / "seen"
    command = f'echo {"x" * 45} {URL} "{VALUE}" >{seen}; cat {seen}; exit 1'
    flags = [f"--command={command}", f'--setup=: {URL} "{VALUE}"', f"--env=HF_TOKEN={VALUE}", "--max_attempts=2"]
    launched = cli(*flags)
    assert (launched.returncode, f"{URL} {VALUE}" in seen.read_text()) == (1, True)
    own_lines = [line for line in launched.stderr.splitlines() if not line.startswith("worker/0 |")]
    texts = {"launch": "\n".join([launched.stdout, *own_lines])}
    for words in (["plan", *flags], ["plan", "--json", *flags], ["status", "--json"], ["report", "default", "--csv"]):
        done = cli(*words)
        assert "***@example.com" in done.stdout
        texts[" ".join(words[:2])] = done.stdout + done.stderr
    texts["error"] = cli(*flags, "--num_workers", VALUE, "--num_ps", URL).stderr
    texts.update((str(path), path.read_text()) for path in home.rglob("*.json"))
    assert {name: text for name, text in texts.items() if re.search("ghp_|hf_it|s-a-secret", text)} == {}


def test_a_sweep_stores_and_shows_no_secret_and_keeps_its_cells_apart(local, home, capfd):
    matrix = {"matrix": {"command": [f": https://me:{TOKEN}{number}@h {VALUE}" for number in (1, 2)]}}
    planned = launcher.sweep(matrix, env=[f"HF_TOKEN={VALUE}"], dry_run=True)
    first, second = launcher.sweep(matrix, env=[f"HF_TOKEN={VALUE}"])
    assert first.cell != second.cell
    texts = [json.dumps(planned[0].to_dict()), *capfd.readouterr()]
    texts += [path.read_text() for path in home.rglob("*.json")]
    assert [text for text in texts if re.search("ghp_|hf_it", text)] == []


def test_a_short_value_is_not_masked(local):
    for env in ([], ["DEBUG=1"]):
        launcher.launch(command="echo rate 1", metric=r"rate (\d+)", env=env)
    rows = launcher.report("default").rows
    assert [row["options"]["command"] for row in rows] == ["echo rate 1"] * 2


def test_credentials_that_release_0_1_0_stored_are_not_shown(local, home):
    result = launcher.launch(command="true")
    stored = result.to_dict()
    stored["settings"]["command"] = f"git clone {URL}"
    (home / f"runs/default/{result.job}/result.json").write_text(json.dumps(stored))
    for words in (["status", "--json"], ["report", "default", "--csv"], ["attach", "default"]):
        shown = cli(*words).stdout
        assert (TOKEN in shown, "https://***@example.com" in shown) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("is_from_release_0_1_0", [False, True])
def test_attach_never_runs_a_masked_command(local, home, is_from_release_0_1_0):
    command = f"echo got {URL}; [ -e tried ] || {{ touch tried; sleep 600; }}"
    process = start_cli(f"--command={command}", "--max_attempts=2")
    job = job_of(log_containing(home, "worker/0", "got"))
    process.kill()
    finish(process)
    if is_from_release_0_1_0:
        (published,) = home.glob(f"local/*/.launcher-node/v1/*/jobs/{job}/job.json")
        published.write_text(published.read_text().replace("https://***@example.com/r.git", URL))
    eventually(lambda: list(home.glob("local/**/tried")))
    kill_at_once(job_processes(job)["worker/0"])
    done = cli("attach", "default")
    if is_from_release_0_1_0:
        assert (done.returncode, (home / f"runs/default/{job}/attempt-2/worker/0.log").read_text()) == (
            0,
            f"got {URL}\n",
        )
    else:
        assert (done.returncode, "not retried. The credentials in its command" in done.stderr) == (1, True)


def test_an_export_that_would_hold_a_value_of_env_is_refused():
    done = cli("export", "kubernetes", "--image=busybox", f"--command=echo {TOKEN}", f"--env=TOKEN={TOKEN}")
    assert (done.returncode, done.stdout, TOKEN in done.stderr) == (2, "", False)


def test_no_container_image_is_built_with_a_credential():
    done = cli("export", "tekton", "--image=r.io/i", "--builder_image=buildah", f"--benchmarks_repo={URL}")
    assert (done.returncode, "image's history" in done.stderr, TOKEN in done.stderr) == (2, True, False)
