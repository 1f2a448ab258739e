"""Take a snapshot of an attempt's ranks from all its nodes. It needs no lease, and changes nothing in the job."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import LauncherError
from launcher.hangs.py_spy import PySpySupply
from launcher.hangs.snapshot import Collective, Frame, RankStack, Snapshot, Thread
from launcher.remote.job_folder import JobFolder
from launcher.types import split_name

GATHER_SECONDS = 120
Json = Mapping[str, Any]


def gather(
    tasks: Mapping[JobFolder, Sequence[str]], attempt: int, supply: PySpySupply, interrupt: Interrupt
) -> Snapshot:
    """Return the ranks of each node's tasks. Those that cannot be read say why."""
    answers: dict[JobFolder, Json] = {}
    problems: dict[JobFolder, str] = {}

    def ask(folder: JobFolder) -> None:
        try:
            answer = answers[folder] = folder.dump_stacks("dump", attempt, *tasks[folder])
            if not answer["has_py_spy"] and any(task["ranks"] for task in answer["tasks"].values()):
                problems[folder] = f"py-spy did not reach its node within {GATHER_SECONDS} s"
                supply.bring(folder)
                answers[folder] = folder.dump_stacks("dump", attempt, *tasks[folder])
                problems[folder] = "its node runs no programs from the home folder, so put py-spy on its PATH"
        except LauncherError as error:
            problems[folder] = str(error).splitlines()[0].rstrip(".")

    with suppress(TimeoutError):
        in_parallel(ask, tasks, fail_fast=interrupt, timeout=GATHER_SECONDS)
    arrived, ranks = dict(answers), list[RankStack]()
    for folder, names in tasks.items():
        problem = problems.get(folder, f"its node did not answer within {GATHER_SECONDS} s")
        for name in names:
            if folder in arrived:
                ranks += _ranks_of(name, arrived[folder]["tasks"][name], problem)
            else:
                ranks.append(RankStack(task=name, name=name, state="unreadable", problem=problem))
    others = [task["others"] for answer in arrived.values() for task in answer["tasks"].values()]
    return Snapshot(
        ranks=sorted(ranks, key=lambda rank: (rank.is_server, split_name(rank.task), rank.rank or 0)),
        is_complete=len(arrived) == len(tasks),
        cpu_seconds=sum(usage["cpu_seconds"] for usage in others),
        io_bytes=sum(usage["io_bytes"] for usage in others),
        saved_bytes=sum(answer["saved_bytes"] for answer in arrived.values()),
    )


def _ranks_of(name: str, task: Json, why_no_py_spy: str) -> Iterator[RankStack]:
    # Under mpirun, the other workers' tasks are services too.
    is_server = not task["is_main"] and not (split_name(name)[0] == "worker" and task["ranks"])
    if not task["ranks"]:
        state: Any = "no_rank" if task["is_running"] else "exited"
        if task["exit_code"]:
            state = "exited" if task["exit_code"] == "0" else "failed"
        yield RankStack(task=name, name=name, state=state, is_server=is_server)
        return
    for rank in task["ranks"]:
        own_name = f"process {rank['pid']}" if rank["rank"] is None else f"rank {rank['rank']}"
        is_read = rank["threads"] or rank["collectives"]
        yield RankStack(
            task=name,
            name=f"{own_name} of {name}" if task["started_ranks"] > 1 else name,
            state="stopped" if rank["is_stopped"] else "running" if is_read else "unreadable",
            problem=None if rank["threads"] else rank["problem"] or why_no_py_spy,
            is_server=is_server,
            threads=[Thread(own["name"], [Frame(*frame) for frame in own["frames"]]) for own in rank["threads"]],
            collectives=[Collective(**entry) for entry in rank["collectives"]],
            **{key: rank[key] for key in ("rank", "pid", "moves", "cpu_seconds", "io_bytes")},
        )
    for _ in range(task["started_ranks"] - len(task["ranks"])):
        yield RankStack(task=name, name=f"a rank of {name}", state="exited")
