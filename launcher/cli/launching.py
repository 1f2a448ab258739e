"""The launch command, and its signals."""

import os
import signal
import threading
from dataclasses import replace

from launcher.cli.arguments import Arguments
from launcher.cli.output import Console
from launcher.errors import INTERRUPTED_EXIT_CODE, command_hint
from launcher.events import Alert
from launcher.jobs.supervisor import Supervisor
from launcher.planning.plans import make_plan
from launcher.reports.summaries import summarise_result
from launcher.settings.load import load_settings
from launcher.waiting import Background, Interrupt, Interrupted


def launch(arguments: Arguments, console: Console) -> None:
    settings = load_settings(arguments.settings)
    plan = make_plan(settings, console.progress(quiet=settings.job.quiet), Interrupt())
    supervisor = Supervisor(plan)

    def show_result() -> None:
        result = supervisor.result
        console.result(result.to_dict(), summarise_result(result) if result.attempts else None)

    def on_signal(*_: object) -> None:
        if not plan.provider.interrupt.is_set():
            plan.provider.interrupt.set()
            plan.provider.report(Alert("Stopping and cleaning up. Ctrl-C again leaves at once."))
            return
        threading.Timer(2, os._exit, [INTERRUPTED_EXIT_CODE]).start()  # In case the terminal takes no output.
        console.result(replace(supervisor.result, status="interrupted").to_dict(), None)
        hint = command_hint("terminate", f"--run={supervisor.record.run}")
        console.say(f"Left without cleaning up: tasks and nodes may still be running. To end them: {hint}")
        os._exit(INTERRUPTED_EXIT_CODE)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    # A closed terminal ends neither the job nor its supervision. A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        Background(supervisor.run, plan.provider.interrupt).wait()
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        console.last_word = supervisor.still_billing
        show_result()
