"""Behaves like tf_cnn_benchmarks without TensorFlow, and misbehaves on demand.

Its servers really listen and its clients really connect, at once and only once, so a wrong cluster spec,
start order or security group fails it. `--script` is JSON: for "worker/1" or "worker/1@2" (in attempt 2
only), a list of [action, argument...] to do instead of the usual.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

SHOWN = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "TF_USE_LEGACY_KERAS", "PATH", "ACTIVATED")
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])
script = json.loads(flags.pop("script", "{}"))
role, index = flags.get("job_name", "worker"), int(flags.get("task_index", 0))
workers = flags.get("worker_hosts", "").split(",")
controlled = "controller_host" in flags
servers = workers if controlled else flags["ps_hosts"].split(",") if "ps_hosts" in flags else []
connections = []


def address(text):
    host, port = text.split(":")
    return host, int(port)


def serve():
    with socket.create_server(address(servers[index])) as server:
        print(f"Running parameter server {index}")
        while True:
            threading.Thread(target=drain, args=[server.accept()[0]], daemon=True).start()


def drain(connection):
    with connection, suppress(OSError):
        while connection.recv(4096):
            pass


def steps(count=3, pause=0):
    connections.extend(socket.create_connection(address(server), timeout=5) for server in servers)
    print("Running warm up")
    for step in range(1, count + 1):
        time.sleep(pause)
        for connection in connections:
            with suppress(OSError):
                connection.send(b".")
        print(f"{step * 100}\timages/sec: {100 + index}.0 +/- 0.1 (jitter = 0.2)\t2.500")


def total(value=None):
    print(f"total images/sec: {(100 if controlled else 100.5 * len(workers)) if value is None else value:.2f}")


def fit(largest):
    if int(flags["batch_size"]) > largest:
        sys.exit("ResourceExhaustedError: OOM when allocating tensor")


def only(name, value, *action):
    """Does the action if the flag has that value."""
    if flags.get(name) == value:
        actions[action[0]](*action[1:])


def escape():
    """Leave a child behind that has its own session and ignores SIGTERM."""
    subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=True)


def await_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    print("waiting for a signal")
    signal.sigwait([signal.SIGUSR1])


def await_sampler():
    """A node's sampler starts after its tasks, and on a busy machine seconds after."""
    attempt_folder = Path("/proc/self/fd/1").resolve().parents[2]
    while not any(b"cpu_percent" in log.read_bytes() for log in attempt_folder.glob("telemetry_*/*/log")):
        time.sleep(0.05)


actions = {
    "await_sampler": await_sampler,
    "await_signal": await_signal,
    "serve": serve,
    "steps": steps,
    "total": total,
    "fit": fit,
    "only": only,
    "escape": escape,
    "say": print,
    "bytes": lambda text, times=1: sys.stdout.buffer.write(text.encode("latin1") * times),
    "clock": lambda: print(f"clock {time.time()}"),
    "sleep": time.sleep,
    "hang": lambda: time.sleep(600),
    "exit": sys.exit,
    "die": lambda: os.kill(os.getpid(), 9),
}

print(
    "started",
    json.dumps(
        {"flags": flags, "env": {name: os.environ[name] for name in SHOWN if name in os.environ}, "pid": os.getpid()}
    ),
)
attempt, task = re.search(r"attempt-(\d+)/(.*)", os.environ["LAUNCHER_TASK_TOKEN"]).groups()
usual = [["serve"]] if role == "ps" or (controlled and role == "worker") else [["steps"], ["total"]]
for action, *arguments in script.get(f"{task}@{attempt}", script.get(task, usual)):
    actions[action](*arguments)
