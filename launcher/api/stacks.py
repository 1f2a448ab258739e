"""`stacks`: where every rank of a run's job is now."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from typing_extensions import Unpack

from launcher.api.keywords import LocatingKeywords, show_keywords
from launcher.api.search import progress_for, search
from launcher.concurrency import Interrupt, try_all
from launcher.errors import LauncherError, Problems, SettingsError, command_hint
from launcher.events import Listener, Note, Phase
from launcher.hangs.gather import gather
from launcher.hangs.py_spy import PySpySupply
from launcher.hangs.snapshot import RankStack
from launcher.hangs.stacks import Stacks
from launcher.jobs.journal import read_job, recency
from launcher.jobs.recovery import open_shells
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord, run_named
from launcher.state.result import JobResult


@show_keywords
def stacks(run: str, **settings: Unpack[LocatingKeywords]) -> Stacks:
    """Return where every rank of the run's job is now, from any computer. The job is not disturbed."""
    run = run_named(run, must_be_latest=True)
    keywords = {**settings, "run": run}
    progress = progress_for(keywords)
    try:
        return take_stacks(run, keywords, progress)
    finally:
        progress.flush()


def take_stacks(run: str, keywords: Mapping[str, Any], report: Listener) -> Stacks:
    found = search(keywords, report, run=run)
    if not (listing := found.choose_listing()):
        found.raise_errors()
        raise _not_running(run) if JobRecord.history(run) else found.no_such_run()
    report(Phase("Taking stacks"))
    with open_shells(listing.provider, listing.own_nodes) as shells:
        result, reached = _running_job(run, shells)
        ids = {node["name"]: node["id"] for node in result.nodes}
        folders = {shell.node.id: JobFolder(shell, str(result.job)) for shell in reached}
        tasks: dict[JobFolder, list[str]] = {}
        missed = []
        for task in result.tasks:
            if folder := folders.get(ids[task.node]):
                tasks.setdefault(folder, []).append(task.name)
            else:
                problem = "its node is stopped, gone or out of reach"
                missed.append(RankStack(task=task.name, name=task.name, state="unreadable", problem=problem))
        interrupt = Interrupt()
        snapshot = gather(tasks, result.attempts, PySpySupply(result.attempts, len(tasks), interrupt), interrupt)
    ranks = [*snapshot.ranks, *missed]
    if all(rank.state in ("exited", "failed") for rank in ranks):
        raise _not_running(run)
    taken = Stacks.of(str(result.job), result.attempts, ranks, is_stalled=False)
    if record := JobRecord.find(taken.job):
        with suppress(LauncherError):
            report(Note(f"Saved as {taken.save(record, f'stacks-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}')}"))
    return taken


def _running_job(run: str, shells: Sequence[Shell]) -> tuple[JobResult, list[Shell]]:
    """Return the latest job as the nodes have it, and the shells of the nodes that answer."""
    problems = Problems()
    answers = list(filter(None, try_all(lambda shell: (shell, read_job(shell)), shells, problems, Interrupt())))
    if not answers:
        problems.raise_all()
    latest = max((published.result for _, published in answers if published), key=recency, default=None)
    if not (latest and latest.status == "running"):
        raise _not_running(run)
    return latest, [shell for shell, _ in answers]


def _not_running(run: str) -> SettingsError:
    advice = f"To see what it is doing: {command_hint('status', run)}"
    for record, _ in JobRecord.history(run)[:1]:
        if kept := sorted(record.folder.glob("attempt-*/stacks*.txt"), key=lambda path: path.stat().st_mtime):
            advice = f"The last stacks of job {record.job} are in {kept[-1]}"
    return SettingsError(f"Run {run} has no tasks running, so there are no stacks to take.\n{advice}")
