"""What can be checked about S3 before a node bills. The nodes check their own access."""

from launcher.errors import LauncherError, SettingsError
from launcher.events import Listener, Note
from launcher.providers.base import ProviderPlan
from launcher.settings.groups import Settings
from launcher.state.output import S3Refusal, s3_client, split_url
from launcher.types import is_s3
from launcher.workloads.triton.settings import InferSettings

WRONG_NAME = ("NoSuchBucket", "InvalidBucketName", "ParamValidationError")


def urls_of(settings: Settings) -> dict[str, str]:
    given = {
        "images" if settings.of(InferSettings).images else "data_dir": settings.task.data_dir,
        "model_repository": settings.of(InferSettings).model_repository,
        "output": settings.job.output,
        "resume": settings.job.resume,
    }
    return {name: url for name, url in given.items() if url and is_s3(url)}


def check_nodes_have_credentials(settings: Settings, provider_plan: ProviderPlan) -> None:
    has_keys = any(name.startswith("AWS_") for name, _ in settings.job.env)
    if provider_plan.no_s3_access and (urls := urls_of(settings)) and not has_keys:
        raise SettingsError(
            f"The nodes need access to {' and '.join(urls.values())}, and your credentials are never copied to them.\n"
            f"{provider_plan.no_s3_access}"
        )


def bucket_problems(settings: Settings, report: Listener) -> list[LauncherError]:
    problems: list[LauncherError] = []
    urls = urls_of(settings)
    if settings.of(InferSettings).models and (repository := urls.pop("model_repository", None)):
        urls.update((f"model {name}", f"{repository.rstrip('/')}/{name}") for name in settings.of(InferSettings).models)
    for name, url in urls.items():
        bucket, prefix = split_url(f"{url.rstrip('/')}/checkpoints" if name == "resume" else url)
        # A job that lost its first node may have only the nodes' own copies.
        searched = prefix.removesuffix("s/") if name == "resume" else prefix
        try:
            with s3_client(settings.aws.profile, settings.aws.region) as client:
                is_empty = not client.list_objects_v2(Bucket=bucket, Prefix=searched, MaxKeys=1).get("Contents")
            if is_empty and name != "output":
                problems.append(SettingsError(f"{name}={url}: there is nothing under s3://{bucket}/{prefix}."))
        except S3Refusal as error:
            if error.code in WRONG_NAME:
                problems.append(SettingsError(f"{name}={url}: there is no bucket {bucket!r}."))
            else:
                report(Note(f"{url} is left for the nodes to check. From this computer: {error}."))
    return problems
