"""Mask secrets in what the launcher reports about a job."""

from dataclasses import replace

from launcher.events import Alert, Event, Listener, Note
from launcher.settings.masking import Variables, mask


def masked_events(report: Listener, env: Variables) -> Listener:
    """Return a listener that masks notes and alerts. A task's own output is passed on as its log has it."""

    def report_masked(event: Event) -> None:
        report(replace(event, text=mask(event.text, env)) if isinstance(event, Note | Alert) else event)

    return report_masked
