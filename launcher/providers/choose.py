"""From settings to a Provider. Each is imported only when chosen, because their libraries load slowly."""

from launcher.events import Listener
from launcher.providers.base import Provider
from launcher.settings.groups import Settings
from launcher.waiting import Interrupt


def choose_provider(settings: Settings, report: Listener, interrupt: Interrupt) -> Provider:
    if settings.run.provider == "local":
        from launcher.providers.local.provider import LocalProvider

        return LocalProvider(settings.run, report, interrupt)

    from launcher.providers.ec2.provider import Ec2Provider

    return Ec2Provider(
        settings.run,
        report,
        interrupt,
        settings=settings.ec2,
        access=settings.access,
        timeout=settings.job.start_timeout,
    )
