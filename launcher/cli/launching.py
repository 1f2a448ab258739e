"""The commands that supervise a job, and their signals."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from launcher.api.attach import Attachment
from launcher.api.detach import supervise
from launcher.cli.arguments import Arguments
from launcher.cli.commands import named_run, progress
from launcher.cli.output import Console
from launcher.concurrency import Background, Interrupt, Interrupted
from launcher.display.summaries import still_billing, summarise_result
from launcher.errors import INTERRUPTED_EXIT_CODE, LauncherError, command_hint
from launcher.events import Alert, Listener
from launcher.jobs.supervisor import Supervision
from launcher.planning.load import load_settings
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult


def launch(arguments: Arguments, console: Console) -> None:
    settings = load_settings(arguments.settings)
    report = console.progress(quiet=settings.job.quiet)
    _see_through(supervise(settings, report), console, report, "Stopping and cleaning up.")


def infer(arguments: Arguments, console: Console) -> None:
    launch(arguments._replace(settings={**arguments.settings, "workload": "triton"}), console)


def attach(arguments: Arguments, console: Console) -> None:
    report = progress(arguments, console)
    attachment = Attachment(named_run(arguments), arguments.settings, report)
    _see_through(attachment, console, report, "Leaving the job as it is.", ends_job=False)


def _see_through(
    supervision: Supervision, console: Console, report: Listener, on_interrupt: str, *, ends_job: bool = True
) -> None:
    try:
        with interruptible(
            supervision.interrupt, lambda: supervision.result, console, report, on_interrupt, ends_job=ends_job
        ):
            Background(supervision.run, supervision.interrupt).wait()
    finally:
        result = supervision.result
        console.last_word = still_billing(result)
        console.result(result.to_dict(), summarise_result(result) if result.attempts else None)


@contextmanager
def interruptible(
    interrupt: Interrupt,
    result: Callable[[], JobResult],
    console: Console,
    report: Listener,
    on_interrupt: str,
    *,
    ends_job: bool = True,
) -> Iterator[None]:
    """Make the first signal set `interrupt`, and the second leave at once with the result so far.

    If an interrupt `ends_job`, the second signal also records that.
    """

    def on_signal(*_: object) -> None:
        if not interrupt.is_set():
            interrupt.set()
            report(Alert(f"{on_interrupt} Ctrl-C again leaves at once."))
            return
        threading.Timer(2, os._exit, [INTERRUPTED_EXIT_CODE]).start()  # In case the terminal takes no output.
        so_far = result()
        if ends_job:
            _record_interruption(so_far)
        console.result(_interrupted(so_far).to_dict(), None)
        hint = command_hint("terminate", f"--run={so_far.run}")
        console.say(f"Left without cleaning up: tasks and nodes may still be running. To end them: {hint}")
        os._exit(INTERRUPTED_EXIT_CODE)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    # A closed terminal ends neither the job nor its supervision. A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        yield
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)


def _record_interruption(latest: JobResult) -> None:
    """Conclude the record of the job that this process supervises. `latest` may be newer than what is stored."""
    for record, stored in JobRecord.history(str(latest.run)):
        if stored.status == "running" and record.supervisor_pid() == os.getpid():
            with suppress(LauncherError):
                record.write(_interrupted(latest if latest.job == record.job else stored))


def _interrupted(result: JobResult) -> JobResult:
    return replace(result, status="interrupted") if result.status == "running" else result
