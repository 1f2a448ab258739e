"""Run `python -m launcher` in a fork of a process that has loaded its libraries, which is most of a command's cost."""

import atexit
import gc
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "AWS_DATA_PATH")
"""A fork would not obey another value of a variable that begins with one of these."""
PRELOADED = (
    "launcher.cli.main",
    "launcher.api.launch",
    "launcher.api.attach",
    "launcher.api.history",
    "launcher.providers.local.provider",
    "launcher.providers.ec2.provider",
    "launcher.workloads.command.workload",
    "launcher.workloads.benchmark.workload",
)


def start_up_variables():
    return {name: value for name, value in os.environ.items() if name.startswith(READ_AT_START)}


class ForkedCli:
    """Its server starts with the first command, and runs one command at a time."""

    def __init__(self):
        self._lock = threading.Lock()
        self._server = self._socket = self._variables = None
        atexit.register(self.close)

    def run(self, words, timeout):
        """Return the completed process, or None if only a new interpreter will do."""
        if sys.platform != "linux" or not self._lock.acquire(blocking=False):
            return None
        try:
            if start_up_variables() != self._variables:
                self.close()
                self._start()
            return self._run(words, timeout)
        except BaseException:
            self._variables = None  # The next test gets a new server, and so not this command's answer.
            raise
        finally:
            self._lock.release()

    def close(self):
        if self._server:
            self._socket.close()
            self._server.communicate()
        self._server = self._variables = None

    def _start(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._variables = start_up_variables()
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=REPOSITORY,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # Python chooses its buffering by what it finds here at its start.
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )

    def _run(self, words, timeout):
        os.umask(umask := os.umask(0o022))
        request = {"words": words, "env": dict(os.environ), "cwd": str(Path.cwd()), "umask": umask}
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        with open(os.memfd_create("request"), "w+") as file:  # noqa: PTH123
            json.dump(request, file)
            file.seek(0)
            socket.send_fds(self._socket, [b"run"], [file.fileno(), their_stdout, their_stderr])
        os.close(their_stdout)
        os.close(their_stderr)
        self._socket.settimeout(timeout)
        pid = self._socket.recv(100)
        assert pid, self._server.stderr.read().decode()
        readers = ThreadPoolExecutor(2)
        texts = readers.map(_read, (stdout, stderr), timeout=timeout)
        readers.shutdown(wait=False)
        try:
            exit_code = int(self._socket.recv(100))
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
            raise
        return subprocess.CompletedProcess(words, exit_code, *texts)


def _read(descriptor):
    with open(descriptor) as pipe:  # noqa: PTH123
        return pipe.read()


def _preload():
    gc.disable()
    for name in PRELOADED:
        pkgutil.resolve_name(name)
    loader = pkgutil.resolve_name("launcher.providers.ec2.api:_shared_loader")(os.environ.get("AWS_DATA_PATH"))
    loader.load_service_model("ec2", "service-2", api_version=None)
    loader.load_data_with_path("endpoints")
    pkgutil.resolve_name("pydantic:TypeAdapter")(int)
    gc.freeze()
    gc.enable()


def _await_fork(connection):
    """Serve requests, and return only in a fork, with the request's descriptors."""
    while descriptors := socket.recv_fds(connection, 100, 3)[1]:
        if not (pid := os.fork()):
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(b"%d" % pid)
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def main():
    _preload()
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        request_file, *outputs = _await_fork(connection)
    request = json.loads(_read(request_file))
    for number, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[1:], sys.path[0] = request["words"], request["cwd"]
    runpy.run_module("launcher", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
