"""`detach`: the whole launch runs in a process of its own, and this one relays its events until the tasks run.

The settings reach it through a pipe, because they may hold secrets.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any, NamedTuple

from launcher.concurrency import Background, Interrupt, Interrupted, poll
from launcher.display.progress import Progress
from launcher.display.summaries import still_billing
from launcher.errors import LauncherError
from launcher.events import Event, Listener
from launcher.jobs.supervisor import Supervision, create_supervisor
from launcher.planning.plans import make_plan
from launcher.providers.registry import create_provider
from launcher.settings.groups import Settings
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import Node


def supervise(settings: Settings, report: Listener) -> Supervision:
    """Check a launch, and return what will carry it out."""
    if not settings.job.detach:
        return create_supervisor(make_plan(settings, report, Interrupt()))
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve()"
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes)
    threading.Thread(target=process.wait, daemon=True).start()
    detached = Detached(process, settings, report)
    detached.check_settings()
    return detached


class _Answer(NamedTuple):
    result: JobResult | None
    created: list[Node]
    error: BaseException | None


class Detached:
    """A Supervision whose `run` returns while the job goes on."""

    def __init__(self, process: subprocess.Popen[bytes], settings: Settings, report: Listener) -> None:
        self.interrupt = Interrupt()
        self.result = JobResult(status="failed")
        self._created: list[Node] = []
        self._process = process
        self._settings = settings
        self._report = report

    def check_settings(self) -> None:
        """Have the background process plan the launch, and raise what it finds wrong."""
        try:
            self._ask(self._settings)
        except BaseException:
            self._hang_up()  # It has changed nothing yet, and now never will.
            raise

    @property
    def record(self) -> JobRecord:
        return JobRecord.named(str(self.result.run), str(self.result.job))

    def created(self) -> list[Node]:
        latest = self.record.read() or self.result
        replacements = {node["id"] for node in latest.nodes} - {node["id"] for node in self.result.nodes}
        if not replacements:
            return self._created
        nodes = create_provider(self._settings, self._report, Interrupt()).own_nodes()
        return [*self._created, *(node for node in nodes if node.id in replacements)]

    def run(self) -> JobResult:
        def pass_on_interrupt() -> None:
            poll(lambda: self.interrupt.is_set() or answered.is_set(), float("inf"), None, pause=0.1)
            if self.interrupt.is_set():
                self._process.send_signal(signal.SIGTERM)

        answered = threading.Event()
        relay = threading.Thread(target=pass_on_interrupt, daemon=True)
        relay.start()
        try:
            self._ask("go")
        finally:
            answered.set()
            relay.join()
            self._hang_up()
        if self.interrupt.is_set():  # It came just as the tasks began to run.
            self._process.wait()
            self.result = self.record.read() or self.result
            raise Interrupted
        return self.result

    def cancel(self) -> None:
        self.record.request_cancel()

    def _ask(self, request: object) -> None:
        assert self._process.stdin and self._process.stdout
        try:
            _send(self._process.stdin, request)
            while not isinstance(message := pickle.load(self._process.stdout), _Answer):
                self._report(message)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise LauncherError("The launcher's background process has died. `status` shows what it left.") from error
        self.result = message.result or self.result
        self._created = message.created
        if message.error:
            raise message.error

    def _hang_up(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()


class _Relay:
    """The background process's Listener. Events go to its log, and to the foreground while that listens."""

    def __init__(self) -> None:
        self._pipe: IO[bytes] | None = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        self._log = Progress()
        os.dup2(2, 1)

    def __call__(self, event: Event) -> None:
        self._log(event)
        self.send(event)

    def send(self, message: object, *, last: bool = False) -> None:
        with self._lock, suppress(OSError):
            pipe = self._pipe
            if last:
                self._pipe = None
            if pipe:
                _send(pipe, message)


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _serve() -> None:
    """Run the launch, as the background process."""
    relay = _Relay()
    interrupt = Interrupt()
    signal.signal(signal.SIGTERM, lambda *_: interrupt.set())
    try:
        supervisor = create_supervisor(make_plan(pickle.load(sys.stdin.buffer), relay, interrupt))
    except Exception as error:
        relay.send(_Answer(None, [], _portable(error)))
        return
    with (supervisor.record.folder / "supervisor.log").open("ab") as log:
        os.dup2(log.fileno(), 2)

    def answer(error: Exception | None = None, *, last: bool) -> None:
        relay.send(_Answer(supervisor.result, supervisor.created(), error and _portable(error)), last=last)

    def answer_once_tasks_run() -> None:
        supervisor.tasks_run.wait()
        answer(last=True)

    answer(last=False)
    if not sys.stdin.buffer.read(1):  # The foreground left without telling it to go on.
        return
    threading.Thread(target=answer_once_tasks_run, daemon=True).start()
    try:
        Background(supervisor.run, interrupt).wait()
        answer(last=True)
    except Exception as error:
        answer(error, last=True)
        print(f"Error: {str(error) or 'Interrupted.'}", file=sys.stderr)
    print(still_billing(supervisor.result) or "The job is over.", file=sys.stderr)


def _portable(error: Exception) -> Exception:
    return error if isinstance(error, LauncherError | Interrupted) else LauncherError(f"Unexpected {error!r}.")
