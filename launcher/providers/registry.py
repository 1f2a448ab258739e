"""The providers, by name. A new one is a folder with a `SPEC`, and one entry here."""

from datetime import datetime, timezone
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from launcher.providers import ec2, hosts, kubernetes, local
from launcher.settings.groups import Settings

if TYPE_CHECKING:
    from launcher.concurrency import Interrupt
    from launcher.events import Listener
    from launcher.providers.base import Provider
    from launcher.providers.lookups import Lookups

PROVIDERS = {spec.name: spec for spec in (ec2.SPEC, local.SPEC, hosts.SPEC, kubernetes.SPEC)}


def create_provider(
    settings: Settings,
    report: "Listener",
    interrupt: "Interrupt",
    began: datetime | None = None,
    lookups: "Lookups | None" = None,
) -> "Provider":
    """Return the provider that the settings name. `began` is the time of the launch, from which `max_hours` counts."""
    provider_class: type[Provider] = resolve_name(PROVIDERS[settings.run.provider].provider)
    provider = provider_class(settings, report, interrupt, began or datetime.now(timezone.utc))
    if lookups:
        provider.lookups = lookups
    return provider
