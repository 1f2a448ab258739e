"""Two people who use one login on one computer share its records. Their AWS identities tell those apart."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from launcher.errors import LauncherError
from launcher.providers.base import Provider
from launcher.settings.groups import AwsSettings
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult

if TYPE_CHECKING:
    from launcher.providers.ec2.identity import Caller

Job = tuple[JobRecord, JobResult]


def without_foreign_profile(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a place's saved profile if AWS_PROFILE is another person's in the same account, who must not act as them."""
    if not saved.get("profile"):
        return dict(saved)
    from launcher.providers.ec2.identity import ambient_profile  # boto3 loads slowly.

    if ambient_profile() not in (None, saved["profile"]):
        theirs, ours = (_caller(saved.get("region"), profile) for profile in (saved["profile"], None))
        if theirs and ours and theirs.account == ours.account and theirs != ours:
            return {name: value for name, value in saved.items() if name != "profile"}
    return dict(saved)


def own_jobs(jobs: Sequence[Job], values: Mapping[str, Any]) -> list[Job]:
    """Leave out the jobs that a namesake launched, unless the locating `values` name an owner."""

    @cache
    def caller(region: str | None, saved_profile: str | None) -> "Caller | None":
        saved = without_foreign_profile({"region": region, "profile": saved_profile})
        return _caller(region, values.get("profile") or saved.get("profile"))

    def is_own(record: JobRecord, result: JobResult) -> bool:
        launch = stored_launch(record)
        if not launch.get("identity") or values.get("owner"):
            return True
        found = caller(result.region, launch.get("identity_profile"))
        return not found or found.identity == launch["identity"]

    return [job for job in jobs if is_own(*job)]


def is_location_in_use(provider: Provider, run: str) -> bool:
    """Whether the run has nodes of ours, or of a namesake who launched here and so has the same saved place."""
    name = provider.owner
    used_here = {node["id"] for _, result in JobRecord.history(run) if result.owner == name for node in result.nodes}
    return any(node.owner == name or node.id in used_here for node in provider.nodes(run=run))


def stored_launch(record: JobRecord) -> Mapping[str, Any]:
    """The job's stored settings. A damaged file counts as empty, so that it blocks no teardown."""
    try:
        return record.read_launch() or {}
    except LauncherError:
        return {}


def _caller(region: str | None, profile: str | None) -> "Caller | None":
    """None if AWS does not say."""
    from launcher.providers.ec2.api import Aws
    from launcher.providers.ec2.identity import find_caller

    try:
        return find_caller(Aws.connect(AwsSettings(region=region, profile=profile)).brief)
    except LauncherError:
        return None
