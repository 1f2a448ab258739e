"""ami/uv_install.py with the real pip and uv, and package indexes on this machine."""

import base64
import os
import ssl
import subprocess
import threading
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pip
import pytest
from werkzeug.serving import make_ssl_devcert

from launcher.bundled import ami_file
from tests.helpers import write
from tests.rigs.mirror import UV, write_uv_wheel, write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not UV.exists(), reason="needs uv, which scripts/test installs")]

LOGIN = "user:s3cr3t"
NOBODY_LISTENS = "http://127.0.0.1:1"


class Index(SimpleHTTPRequestHandler):
    """Serves a folder to those who log in, also as a proxy for any address."""

    def send_head(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            return self.send_error(401)
        self.path = urlsplit(self.path).path
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path):
    """The index `first` has uv and version 1 of a package, and `second` has its versions 2 and 3."""
    for folder in ("first/uv", "first/sheep", "second/sheep"):
        (tmp_path / folder).mkdir(parents=True)
    write_uv_wheel(tmp_path / "first/uv")
    for index, version in [("first", "1"), ("second", "2"), ("second", "3")]:
        write_wheel(tmp_path / index / "sheep", "sheep", version, {"sheep.py": ""})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=tmp_path)) as server:

        def start(certificate=None):
            if certificate:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(*certificate)
                server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            return f"localhost:{server.server_port}"

        yield start
        server.shutdown()


def install(home, configuration, package="sheep", **variables):
    """Return the run, and the packages that it has left in a new environment."""
    write(home, {"pip.conf": configuration})
    venv.create(home / "env", symlinks=True)
    (packages,) = home.glob("env/lib/*/site-packages")
    (packages / "pip").symlink_to(Path(pip.__file__).parent)
    before = set((home / "env").iterdir())
    variables.update(HOME=str(home), PATH=os.defpath, PIP_CONFIG_FILE=str(home / "pip.conf"))
    # This machine's own configuration must lead nowhere else.
    variables.update(XDG_CONFIG_DIRS=str(home), LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", ""))
    words = [home / "env/bin/python", "-I", "-c", ami_file("uv_install.py"), package]
    done = subprocess.run(words, env=variables, capture_output=True, text=True, umask=0o002)
    assert {path.name for path in set((home / "env").iterdir()) - before} <= {".lock"}
    assert not (home / ".cache").exists() and "s3cr3t" not in done.stdout + done.stderr
    return done, [path.stem for path in packages.glob("*.dist-info")]


def test_it_takes_the_best_version_of_pips_indexes_within_its_constraints(serve, tmp_path):
    server = f"http://{LOGIN}@{serve()}"
    write(tmp_path, {"limits.txt": "sheep<3"})
    configuration = f"""[global]
index-url = {NOBODY_LISTENS}
constraint = {tmp_path}/limits.txt
timeout = 20.5
[install]
extra-index-url =
  {server}/empty
  {server}/first
"""
    done, installed = install(tmp_path, configuration, PIP_INDEX_URL=f"{server}/second", UV_INDEX=NOBODY_LISTENS)
    assert (done.returncode, installed) == (0, ["sheep-2"]), done.stderr
    (module,) = tmp_path.glob("env/lib/*/site-packages/sheep.py")
    assert module.stat().st_mode & 0o060 == 0o060  # In a container, any user of the group may change it.


def test_it_goes_through_pips_proxy(serve, tmp_path):
    index = NOBODY_LISTENS.replace("//", f"//{LOGIN}@")
    done, installed = install(tmp_path, f"[global]\nindex-url = {index}/first\nproxy = http://{serve()}\n")
    assert (done.returncode, installed) == (0, ["sheep-1"]), done.stderr


def test_it_trusts_pips_certificate(serve, tmp_path):
    certificate = make_ssl_devcert(str(tmp_path / "own"), host="localhost")
    configuration = f"[global]\nindex-url = https://{LOGIN}@{serve(certificate)}/first\ncert = ~/own.crt\n"
    done, installed = install(tmp_path, configuration)
    assert (done.returncode, installed) == (0, ["sheep-1"]), done.stderr


@pytest.mark.parametrize(
    ("more", "package", "reason"),
    [
        ("find-links = ~/first/sheep", "sheep", "pip could not get uv=="),
        ("find-links = ~/first/uv", "wolf", "uv has failed"),
        ("find-links = ~/first/uv ~/first/sheep\nrequire-hashes = true", "sheep", "configured with require-hashes"),
        ("find-links = ~/first/uv ~/first/sheep\nindex-url = http://127.0.0.2:1", "sheep", "does not trust 127.0.0.2"),
    ],
)
def test_it_says_why_it_leaves_the_work_to_pip(serve, tmp_path, more, package, reason):
    serve()
    done, installed = install(tmp_path, f"[global]\nno-index = true\n{more}\n", package)
    assert (done.returncode, installed, reason in done.stderr) == (1, [], True), done.stderr
