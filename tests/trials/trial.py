"""One trial: a job on the simulated EC2 with at most one planted fault, and what the launcher should say about it."""

import os
import random
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import launcher
from tests.helpers import job_processes

COMMANDS = {"PyTorch": "torchrun trials/train_torch.py", "TensorFlow": "python trials/train_tensorflow.py"}
SLOWDOWNS = {  # The finding, and the cause in a report.
    "shaped_link": ("slow_link", "communication"),
    "starved_node": ("straggler", "slowest_node"),
    "slow_loader": ("slow_input", "input"),
    "slow_rank": ("straggler", "slowest_node"),
}
HANGS = ("sleeping_rank", "mismatched_collective")
STALL_SECONDS = 20


class Trial(NamedTuple):
    framework: str
    workers: int
    fault: str | None = None
    culprit: int = 0
    severity: float = 0
    """From 0 to 1, which makes a slowdown cost about a third to two thirds of the rate."""

    @classmethod
    def draw(cls, seed, framework, fault):
        chance = random.Random(f"{seed} {framework} {fault}")
        workers = chance.choice([3, 4])
        return cls(framework, workers, fault, chance.randrange(workers), round(chance.random(), 2))

    @property
    def node(self):
        return f"worker/{self.culprit}"

    def __str__(self):
        return f"{self.framework} on {self.workers}" + (f", {self.fault} on {self.node}" if self.fault else "")

    def is_named_in(self, result):
        """Return whether the result gives the planted cause and node, and blames nothing else."""
        if self.fault in HANGS:
            return bool(result.failure) and result.failure.task == self.node
        named = [(finding.kind, finding.subject) for finding in result.findings]
        return named == [(SLOWDOWNS[self.fault][0], self.node)]

    def run(self, seconds):
        """Return the job's result. All trials have one command, so that a report puts them into one series."""
        options = f"--seconds={seconds}"
        if self.fault in (*HANGS, "slow_loader", "slow_rank"):
            options += f" --fault={self.fault} --culprit={self.culprit} --ms={150 + 300 * self.severity}"
        command = f"{COMMANDS[self.framework]} $(cat options)"
        cluster = launcher.Cluster(run=f"trials-{self.workers}", num_workers=self.workers, command=command, quiet=True)
        cluster.up().exec(f"echo {options} >options")
        job = cluster.start(
            upload=[f"{Path(__file__).parent}:trials"],
            metric=r"(\S+) samples/sec",
            unit="samples",
            metric_scope="cluster",
            max_attempts=1,
            stall_timeout=STALL_SECONDS if self.fault in HANGS else None,
        )
        with ExitStack() as undo:
            if plant := {"shaped_link": self._shape_link, "starved_node": self._starve}.get(self.fault):
                next(line for line in job.logs(follow=True) if "samples/sec" in line)
                plant(max(job_processes(job.id)[self.node], key=lambda process: process.memory_info().rss), undo)
            try:
                return job.wait()
            except launcher.JobFailed as error:
                return error.result

    def _shape_link(self, rank, undo):
        """Limit both directions: on the bridge's side of the node's link, and inside the node."""
        instance = rank.environ()["LAUNCHER_TASK_TOKEN"].partition("/")[0]
        network = os.open(f"/proc/{rank.pid}/ns/net", os.O_RDONLY)  # It is needed after the rank has ended.
        undo.callback(os.close, network)
        inside = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{network}"]
        limit = f"tbf rate {75 - 45 * self.severity:.0f}mbit burst 32k latency 400ms".split()
        for enter, link in ([], f"v{instance[-14:]}"), (inside, "eth0"):
            subprocess.run([*enter, "tc", "qdisc", "add", "dev", link, "root", *limit], check=True)
            undo.callback(subprocess.run, [*enter, "tc", "qdisc", "delete", "dev", link, "root"], check=True)

    def _starve(self, rank, undo):
        """The rank gets what a busy loop leaves of one core."""
        hog = undo.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
        undo.callback(hog.kill)
        core, nice = {max(os.sched_getaffinity(0))}, round(11 + 3 * self.severity)
        os.sched_setaffinity(hog.pid, core)
        with suppress(FileNotFoundError):
            Path(f"/proc/{rank.pid}/autogroup").write_text(str(nice))
        for thread in rank.threads():
            os.sched_setaffinity(thread.id, core)
            os.setpriority(os.PRIO_PROCESS, thread.id, nice)
