"""Which files of an upload leave this computer."""

import base64
import io
import json
import shlex
import subprocess
import zipfile

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

import launcher
from launcher.planning.transfers import parse_upload
from launcher.planning.upload_contents import UploadContents, upload_alerts
from tests.helpers import cli
from tests.jobs.transfer.test_uploads import LIST, output, write


@pytest.fixture(autouse=True)
def no_git_settings(monkeypatch):
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)


def git(folder, *words):
    options = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *options, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def repository(folder, files, *tracked):
    git(write(folder, files), "init")
    git(folder, "add", "--force", "--", *tracked)
    git(folder, "commit", "--allow-empty", "--message=first")
    return folder


def sent(source):
    return set(UploadContents(parse_upload(str(source))).files)


def alerts(*texts):
    return "\n".join(alert.text for alert in upload_alerts([parse_upload(str(text)) for text in texts]))


def private_key(form=serialization.PrivateFormat.PKCS8):
    key = ed25519.Ed25519PrivateKey.generate()
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()).decode()


def test_an_upload_has_the_files_that_git_sees(tmp_path):
    names = ["a.py", "a.log", "keep.log", "build/x", "src/build/y", "src/top", "top", "src/b.tmp", "c.tmp", "src/d.log"]
    names += ["tracked.log", "vendor/tracked", "vendor/other", "new/deep/a.log", "new/é :*", "mine.txt", "src/a.swp"]
    rules = {
        ".gitignore": "*.log\r\n!keep.log\nbuild/\nvendor\n/top\n# a.py\nodd\\\n",
        "src/.gitignore": "*.tmp\n!d.log",
    }
    code = repository(tmp_path / "code", {**dict.fromkeys(names, ""), **rules}, "tracked.log", "vendor/tracked")
    write(tmp_path, {"code/.git/info/exclude": "mine.txt", "user/.config/git/ignore": "*.swp"})
    seen = set(git(code, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1])
    assert sent(code) == seen
    assert {"tracked.log", "vendor/tracked"} <= seen and not {"mine.txt", "src/a.swp", "vendor/other"} & seen
    assert sent(code / "src") == {".gitignore", "d.log", "top"}
    assert sent(code / "new/deep") == set()
    assert (sent(code / "build"), sent(code / "vendor")) == ({"x"}, {"tracked", "other"})


def test_empty_folders_are_sent_unless_they_are_ignored(tmp_path):
    code = repository(tmp_path / "code", {".gitignore": "cache/"})
    for name in ("out/deep", "cache"):
        (code / name).mkdir(parents=True)
    assert UploadContents(parse_upload(str(code))).empty_folders == ["out/deep"]


def test_submodules_and_worktrees_follow_their_own_rules(tmp_path, monkeypatch):
    library = repository(tmp_path / "library", {".gitignore": "*.o", "a.log": ""}, ".")
    code = repository(tmp_path / "code", {".gitignore": "*.log", "a.o": ""}, ".")
    git(code, "worktree", "add", "../tree")
    git(code, "submodule", "add", str(library), "library")
    repository(code / "nested", {".gitignore": "b", "a.log": "", "b": ""})
    write(tmp_path, {"code/library/b.o": "", "code/.git/info/exclude": "mine", "tree/mine": "", "tree/b.log": ""})
    monkeypatch.setenv("GIT_DIR", str(library / ".git"))  # As in a hook.
    inner = {f"{folder}/{name}" for folder in ("library", "nested") for name in (".gitignore", "a.log")}
    assert sent(code) == {".gitignore", ".gitmodules", "a.o", *inner}
    assert sent(tmp_path / "tree") == {".gitignore", "a.o"}


@pytest.mark.parametrize("more", [{}, {".git": "gitdir: /nowhere"}])
def test_a_folder_that_is_no_repository_follows_its_gitignore_files(tmp_path, more):
    code = write(tmp_path / "code", {"a.log": "", "src/.gitignore": "*.log", "src/a.log": "", "src/b": "", **more})
    assert sent(code) == {"a.log", "src/.gitignore", "src/b"}


def test_git_is_needed_only_where_it_has_a_say(tmp_path, monkeypatch):
    code = write(tmp_path / "code", {"a": ""})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        assert sent(code) == {"a"}
        with pytest.raises(launcher.SettingsError, match="Install git"):
            sent(write(code, {".gitignore": "a"}))


def test_a_repository_that_git_cannot_read_costs_nothing(local, tmp_path):
    code = write(repository(tmp_path / "code", {"a": ""}, "a"), {".git/index": "damaged"})
    with pytest.raises(launcher.SettingsError, match=r"(?s)git cannot tell.*index"):
        launcher.launch(command="true", upload=code)
    assert not launcher.status(provider="local")


def test_secrets_are_held_back_even_if_git_tracks_them(tmp_path):
    secret = {
        **dict.fromkeys([".env", "a/.env.local", "prod.env", ".aws/credentials", ".ssh/config", ".netrc"], "x"),
        "my key.pem": private_key(),
        "deploy": private_key(serialization.PrivateFormat.OpenSSH),
        "account.json": json.dumps({"private_key": private_key()}),
        "accessKeys.csv": f"Access key ID,Secret access key\r\nAKIA{'A' * 16},{'a1' * 20}",
        "cluster.yaml": f"client-key-data: {base64.b64encode(private_key().encode()).decode()}",
        ".npmrc": f"//registry/:_authToken=npm_{'a1' * 18}",
        "credentials": f"[default]\naws_secret_access_key = {'a1' * 20}\n",
    }
    harmless = {
        **dict.fromkeys([".env.example", "env.py", "gym.env.py", "id_rsa.pub", "tokenizer/token", "venv"], "x"),
        "ca.pem": private_key().replace("PRIVATE KEY", "CERTIFICATE"),
        "parse.py": 'HEADER = "-----BEGIN PRIVATE KEY-----"\naws_secret_access_key = os.environ["KEY"]\n',
    }
    code = repository(tmp_path / "code", {**secret, **harmless}, ".")
    assert sent(code) == set(harmless)
    assert all(name.removesuffix("/credentials").removesuffix("/config") in alerts(code) for name in secret)
    assert (sent(code / ".aws"), sent(code / "deploy")) == ({"credentials"}, {"deploy"})


def test_a_plan_names_what_is_missing_and_its_advice_works(local, tmp_path):
    code = write(tmp_path / "my code", {"conf/.env": "secret ", "a": ""})
    (code / "data").symlink_to(write(tmp_path / "outside", {"file": "data"}))
    said = cli("plan", "--command=true", f"--upload={code}").stderr
    assert "may be secret: conf/.env" in said and f"data -> {tmp_path}/outside" in said
    assert output(launcher.launch(command=LIST, upload=code)).split() == ["./a", "./data"]
    advice = [shlex.split(line.rpartition("by name: ")[2])[0] for line in said.splitlines() if "by name" in line]
    uploads = [code, *(flag.removeprefix("--upload=") for flag in advice)]
    result = launcher.launch(command="[ ! -L data ] && cat conf/.env data/file", upload=uploads)
    assert (output(result), alerts(*uploads)) == ("secret data", "")


def test_only_links_to_what_is_not_uploaded_are_named(tmp_path):
    code = write(tmp_path / "code", {".gitignore": "big/", "big/file": "", ".env": "", "src/a": ""})
    write(tmp_path, {"common/a": ""})
    fine = {"inside": "src/a", "absolute": code / "src", "made later": "out/last", "sibling": "../common", "o": "o"}
    for name, target in {**fine, "ignored": "big/file", "settings": ".env", "up": "../user"}.items():
        (code / name).symlink_to(target)
    said = alerts(f"{code}:code", f"{tmp_path}/common:common")
    assert "them: ignored -> big/file, settings -> .env, up -> ../user. " in said


def test_an_export_holds_no_secret(tmp_path):
    code = write(tmp_path / "code", {".env": "s3cr3t", "key": private_key(), "src/a.py": "a", "named.env": "named"})
    (code / "link").symlink_to("src")
    (code / "settings").symlink_to(".env")
    uploads = [f"--upload={code}", f"--upload={code}/named.env"]
    done = cli("export", "kubernetes", "--image=busybox", "--command=true", *uploads)
    assert "may be secret: .env, key." in done.stderr
    (config_map,) = (item for item in yaml.safe_load_all(done.stdout) if item["kind"] == "ConfigMap")
    archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(config_map["binaryData"]["programs.zip"])))
    names = {name.split("/", 2)[2] for name in archive.namelist() if name.startswith("uploads/")}
    assert names == {"src/a.py", "link/a.py", "named.env"}
