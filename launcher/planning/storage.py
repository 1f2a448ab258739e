"""What can be checked about S3 before a node bills. The nodes check their own access."""

from collections.abc import Mapping

from launcher.errors import LauncherError, SettingsError
from launcher.events import Listener, Note
from launcher.providers.base import ProviderPlan
from launcher.settings.groups import Settings
from launcher.state.output import S3Error, s3_client, split_url
from launcher.types import is_s3

WRONG_NAME = ("NoSuchBucket", "InvalidBucketName", "ParamValidationError")


def s3_urls(settings: Settings, workload_inputs: Mapping[str, str]) -> dict[str, str]:
    """Return all that the job reads from or writes to S3, by the name that messages give it."""
    given = {
        "data_dir": settings.task.data_dir,
        **workload_inputs,
        "output": settings.job.output,
        "resume": settings.job.resume,
    }
    return {name: url for name, url in given.items() if url and is_s3(url)}


def check_nodes_have_credentials(settings: Settings, urls: Mapping[str, str], provider_plan: ProviderPlan) -> None:
    has_keys = any(name.startswith("AWS_") for name, _ in settings.job.env)
    if provider_plan.no_s3_access and urls and not has_keys:
        raise SettingsError(
            f"The nodes need access to {' and '.join(urls.values())}, and your credentials are never copied to them.\n"
            f"{provider_plan.no_s3_access}"
        )


def bucket_problems(settings: Settings, urls: Mapping[str, str], report: Listener) -> list[LauncherError]:
    problems: list[LauncherError] = []
    for name, url in urls.items():
        bucket, prefix = split_url(f"{url.rstrip('/')}/checkpoints" if name == "resume" else url)
        # A job that lost its first node may have only the nodes' own copies.
        searched = prefix.removesuffix("s/") if name == "resume" else prefix
        try:
            with s3_client(settings.aws.profile, settings.aws.region) as client:
                is_empty = not client.list_objects_v2(Bucket=bucket, Prefix=searched, MaxKeys=1).get("Contents")
            if is_empty and name != "output":
                problems.append(SettingsError(f"{name}={url}: there is nothing under s3://{bucket}/{prefix}."))
        except S3Error as error:
            if error.code in WRONG_NAME:
                problems.append(SettingsError(f"{name}={url}: there is no bucket {bucket!r}."))
            else:
                report(Note(f"{url} is left for the nodes to check. From this computer: {error}."))
    return problems
