import signal
from pathlib import Path

from tests.helpers import job_of, job_processes, script

WAITS = script({"worker/0": [["await_signal"], ["steps"], ["total"]]})


def names(*hosts):
    return ",".join(map(str, hosts))


def ssh_file(name):
    (Path.home() / ".ssh").mkdir(exist_ok=True)
    return Path.home() / ".ssh" / name


def wake_worker(log):
    (process,) = [found for found in job_processes(job_of(log))["worker/0"] if "python" in found.name()]
    process.send_signal(signal.SIGUSR1)
