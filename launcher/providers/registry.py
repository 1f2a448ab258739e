"""From settings to a Provider. Each is imported only when chosen, because their libraries load slowly."""

from datetime import datetime, timezone

from launcher.concurrency import Interrupt
from launcher.events import Listener
from launcher.providers.base import Provider
from launcher.settings.groups import Settings


def choose_provider(
    settings: Settings, report: Listener, interrupt: Interrupt, began: datetime | None = None
) -> Provider:
    """`began` is the time of the launch, from which `max_hours` counts."""
    if settings.run.provider == "local":
        from launcher.providers.local.provider import LocalProvider

        return LocalProvider(settings.run, report, interrupt)

    if settings.run.provider == "hosts":
        from launcher.providers.hosts.provider import HostsProvider

        return HostsProvider(settings, report, interrupt)

    began = began or datetime.now(timezone.utc)
    if settings.run.provider == "kubernetes":
        from launcher.providers.kubernetes.provider import KubernetesProvider

        return KubernetesProvider(settings, report, interrupt, began)

    from launcher.providers.ec2.provider import Ec2Provider

    return Ec2Provider(settings, report, interrupt, began)
