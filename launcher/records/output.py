"""The user's `output`: a copy of each job's folder, in a folder or in S3."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.core import is_s3
from launcher.errors import StorageError
from launcher.records.job_record import JobRecord

DELIVERED = ("attempt-*/**/*", "downloads/**/*", "checkpoints/**/*", "result.json")


class S3Refusal(StorageError):
    code = ""


def job_output(output: str, record: JobRecord) -> str:
    return f"{output.rstrip('/')}/{record.run}/{record.job}"


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and a prefix that is empty or ends in a slash."""
    bucket, _, prefix = url[len("s3://") :].rstrip("/").partition("/")
    return bucket, prefix and f"{prefix}/"


@contextmanager
def s3_client(profile: str | None) -> Iterator[Any]:
    """With this computer's credentials."""
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        config = Config(connect_timeout=5, retries={"mode": "standard", "total_max_attempts": 3})
        yield boto3.Session(profile_name=profile).client("s3", config=config)
    except (Boto3Error, BotoCoreError, ClientError) as error:
        refusal = S3Refusal(str(error).splitlines()[0].rstrip("."))
        refusal.code = (
            error.response["Error"].get("Code", "") if isinstance(error, ClientError) else type(error).__name__
        )
        raise refusal from error


def deliver(record: JobRecord, output: str, profile: str | None) -> None:
    """The result goes last, so that whoever sees it finds the rest."""
    place = job_output(output, record)
    names = [
        path.relative_to(record.folder) for each in DELIVERED for path in record.folder.glob(each) if path.is_file()
    ]
    try:
        if is_s3(place):
            bucket, prefix = split_url(place)
            with s3_client(profile) as client:
                for name in names:
                    if not _has_more(client, bucket, f"{prefix}{name}", record.folder / name):
                        client.upload_file(str(record.folder / name), bucket, f"{prefix}{name}")
        elif Path(place).resolve() != record.folder.resolve():
            for name in names:
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(record.folder / name, place / name)
    except OSError as error:
        raise StorageError(f"Could not write to {place}: {error}.\nThe job's files are in {record.folder}.") from error


def _has_more(client: Any, bucket: str, key: str, path: Path) -> bool:
    """A node that was lost may have sent more of its log to S3 than to this computer."""
    if path.suffix != ".log":
        return False
    listed = client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1).get("Contents", [])
    return any(each["Key"] == key and each["Size"] >= path.stat().st_size for each in listed)
