"""Two people who use one login on one computer share its records. Their cloud identities tell those apart."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from launcher.errors import LauncherError
from launcher.providers.base import Provider
from launcher.providers.registry import PROVIDERS
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult

Job = tuple[JobRecord, JobResult]


def without_foreign_profile(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a location's saved settings without those that would act as another person."""
    spec = PROVIDERS.get(saved.get("provider", ""))
    return spec.usable_settings(saved) if spec else dict(saved)


def own_jobs(jobs: Sequence[Job], values: Mapping[str, Any]) -> list[Job]:
    """Leave out the jobs that another identity launched, unless the locating `values` name an owner."""

    @cache
    def caller_identity(provider: str, region: str | None, saved_profile: str | None) -> str | None:
        spec = PROVIDERS[provider]
        saved = spec.usable_settings({"region": region, "profile": saved_profile})
        return spec.caller_identity({"region": region, "profile": values.get("profile") or saved.get("profile")})

    def is_own(record: JobRecord, result: JobResult) -> bool:
        launch = stored_launch(record)
        if not launch.get("identity") or values.get("owner") or result.provider not in PROVIDERS:
            return True
        identity = caller_identity(result.provider, result.region, launch.get("identity_profile"))
        return identity in (None, launch["identity"])

    return [job for job in jobs if is_own(*job)]


def is_location_in_use(provider: Provider, run: str) -> bool:
    """Return whether the run has nodes of ours, or of someone with our name who shares the saved location."""
    name = provider.owner
    used_here = {node["id"] for _, result in JobRecord.history(run) if result.owner == name for node in result.nodes}
    return any(node.owner == name or node.id in used_here for node in provider.nodes(run=run))


def stored_launch(record: JobRecord) -> Mapping[str, Any]:
    """Return the job's stored settings. A damaged file counts as empty, so that it blocks no teardown."""
    try:
        return record.read_launch() or {}
    except LauncherError:
        return {}
