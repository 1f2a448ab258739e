"""The EC2 client, and AWS's errors in words that say what to do."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import boto3
import tenacity
from botocore import exceptions as boto_errors
from botocore.config import Config
from botocore.parsers import ResponseParserError

from launcher.errors import CloudError, SettingsError
from launcher.providers.base import NotSetUp
from launcher.settings.groups import Ec2Settings
from launcher.waiting import Interrupt, retrying

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client

Value = TypeVar("Value")

CONSISTENCY_SECONDS = 60
"""How long EC2 may deny that something new exists."""

_RENEW = "Renew your AWS credentials."
_QUOTA = "Ask for a higher EC2 vCPU quota in Service Quotas, or launch fewer or smaller nodes."
_ELSEWHERE = "Try another --zone or --region, another instance type, or again later."
ADVICE = {
    "AuthFailure": "Check your AWS credentials, this computer's clock, and that the region is enabled.",
    "ExpiredToken": _RENEW,
    "RequestExpired": _RENEW,
    "UnauthorizedOperation": "Your AWS identity needs the permission ec2:{action}.",
    "InsufficientInstanceCapacity": _ELSEWHERE,
    "Unsupported": _ELSEWHERE,
    "InsufficientFreeAddressesInSubnet": "Try another --subnet or --zone.",
    "VcpuLimitExceeded": _QUOTA,
    "InstanceLimitExceeded": _QUOTA,
    "OperationNotPermitted": "Turn off its termination protection.",
    "DependencyViolation": "It costs nothing. Run terminate again once its instances have finished shutting down.",
    "OptInRequired": "Accept the image's terms in the AWS Marketplace.",
    "RequestLimitExceeded": "The account is being throttled. Try again in a minute.",
}


def connect(settings: Ec2Settings) -> "EC2Client":
    try:
        session = boto3.Session(profile_name=settings.profile, region_name=settings.region)
        if session.get_credentials() is None:
            raise NotSetUp(
                "There are no AWS credentials.\n"
                "Set them up (aws configure, or --profile), or run on this computer with --provider=local."
            )
        if not session.region_name:
            raise NotSetUp("There is no AWS region. Give --region, or set AWS_DEFAULT_REGION.")
        # botocore's retries repeat a request with the same client token, so they never launch twice.
        config = Config(retries={"mode": "standard", "total_max_attempts": 5}, connect_timeout=10)
        return session.client("ec2", config=config)
    except (boto_errors.BotoCoreError, boto_errors.ClientError, ValueError) as error:
        raise SettingsError(f"Cannot use the AWS settings: {error}") from error


def error_code(error: BaseException) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, boto_errors.ClientError) else ""


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except boto_errors.ClientError as error:
        code = error_code(error)
        advice = ADVICE.get(code, "").format(action=error.operation_name)
        message = f"Could not {doing}: {error.response.get('Error', {}).get('Message')} ({code})\n{advice}"
        raise CloudError(message.rstrip()) from error
    except (boto_errors.BotoCoreError, ResponseParserError) as error:
        advice = "Check the network, the region and your AWS credentials."
        raise CloudError(f"Could not {doing}: {str(error)[:300]}\n{advice}") from error


def despite(codes: Collection[str], call: Callable[[], Value], interrupt: Interrupt | None = None) -> Value:
    """Repeat a call while it fails with an error that passes once EC2 has caught up with itself."""
    passing = tenacity.retry_if_exception(lambda error: error_code(error) in codes)
    value: Value = retrying(CONSISTENCY_SECONDS, interrupt, longest_pause=3, retry=passing)(call)
    return value
