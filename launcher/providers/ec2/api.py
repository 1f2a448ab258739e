"""Every call to AWS: retried while the error may be transient, and failing with a message that says what to do."""

import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import boto3
import botocore.session
import tenacity
from botocore import exceptions as boto_errors
from botocore import xform_name
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError

from launcher.concurrency import Interrupt, retrying
from launcher.errors import CloudError, SettingsError
from launcher.events import Alert, Listener
from launcher.providers.base import NotSetUp
from launcher.providers.ec2 import denials
from launcher.providers.lookups import AFRESH, Lookups
from launcher.settings.groups import AwsSettings

Codes = Collection[str]
CONSISTENCY_SECONDS = 60
"""How long EC2 may deny that something new exists."""
BUSY_SECONDS = 120
OFFLINE_SECONDS = 20
BRIEF_SECONDS = 0.5
BRIEF_THROTTLED_SECONDS = 5
TAG_SECONDS = 5
"""How long IAM may go on missing the tags of a resource that EC2 lists."""
LONGEST_REASON = 2000

CLIENT_NAMES = {"servicequotas": "service-quotas", "elasticfilesystem": "efs"}
"""boto3's names for the services that IAM calls otherwise."""
OFFLINE = "Offline"
THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "TooManyRequestsException")
NO_CAPACITY = ("InsufficientInstanceCapacity", "InsufficientCapacity", "InsufficientHostCapacity")
NETWORK_ERRORS = (boto_errors.ConnectionError, boto_errors.HTTPClientError, ResponseParserError)

ADVICE = {
    "AuthFailure": "Check your AWS credentials, this computer's clock, and that the region is enabled.",
    "InvalidClientTokenId": "Check your AWS credentials, and that the region is enabled.",
    "OperationNotPermitted": "Turn off its termination protection.",
    "DependencyViolation": "An instance, a network interface or another group's rule still uses it.",
    "OptInRequired": "Accept the image's terms in the AWS Marketplace.",
    "PendingVerification": "AWS is still reviewing the account, which can take hours.",
    "ReservationCapacityExceeded": "The reservation is used up. Launch fewer nodes, or leave it out.",
    "": "Check or renew your AWS credentials.",
    OFFLINE: "Check the network and the region.",
    **dict.fromkeys(["ExpiredToken", "RequestExpired"], "Renew your AWS credentials."),
    **dict.fromkeys(THROTTLED, "The account is being throttled. Try again in a minute."),
}


class Resource(NamedTuple):
    """A kind of resource that the IAM policy allows changing only by its tags."""

    describe: str
    key: str
    filter_name: str
    not_found: str


INSTANCE = Resource("ec2:DescribeInstances", "Reservations", "instance-id", "InvalidInstanceID.NotFound")
SECURITY_GROUP = Resource("ec2:DescribeSecurityGroups", "SecurityGroups", "group-id", "InvalidGroup.NotFound")
PLACEMENT_GROUP = Resource(
    "ec2:DescribePlacementGroups", "PlacementGroups", "group-name", "InvalidPlacementGroup.Unknown"
)
ADDRESS = Resource("ec2:DescribeAddresses", "Addresses", "allocation-id", "InvalidAllocationID.NotFound")
IMAGE = Resource("ec2:DescribeImages", "Images", "image-id", "InvalidAMIID.NotFound")
SNAPSHOT = Resource("ec2:DescribeSnapshots", "Snapshots", "snapshot-id", "InvalidSnapshot.NotFound")
Target = tuple[Resource, Sequence[str]]
"""The resources that a call changes: their kind, and their ids or names."""


class AwsError(CloudError):
    code = ""
    reason = ""
    """In AWS's words."""
    transient = False
    may_have_worked = False


_shared_loader = cache(create_loader)
"""One loader serves all sessions, because reading EC2's API description takes a third of a second."""


class _Session:
    def __init__(self, boto: boto3.Session) -> None:
        self.boto = boto
        self.clock_offset = 0.0
        self.first_denied: dict[str, float] = {}
        self._clients: dict[tuple[str, bool], Any] = {}
        self._lock = threading.Lock()

    def client(self, service: str, *, brief: bool) -> Any:
        with self._lock:
            if (service, brief) not in self._clients:
                # botocore's own retries could not be interrupted, and would repeat a full zone's refusal.
                retries: Any = {"mode": "standard", "total_max_attempts": 1}
                config = Config(retries=retries, connect_timeout=5, read_timeout=5 if brief else 60)
                region = "us-east-1" if service == "pricing" else None
                name: Any = CLIENT_NAMES.get(service, service)
                self._clients[service, brief] = self.boto.client(name, region_name=region, config=config)
            return self._clients[service, brief]


@dataclass(frozen=True)
class Aws:
    """A connection to one region. Its retries end when `interrupt` is set."""

    session: _Session
    interrupt: Interrupt
    is_brief: bool = False
    lookups: Lookups = AFRESH

    @classmethod
    def connect(cls, settings: AwsSettings, interrupt: Interrupt | None = None) -> "Aws":
        """Find the credentials and the region, which may ask the network."""
        try:
            core = botocore.session.get_session()
            core.register_component("data_loader", _shared_loader(os.environ.get("AWS_DATA_PATH")))
            boto = boto3.Session(botocore_session=core, profile_name=settings.profile, region_name=settings.region)
            if boto.get_credentials() is None:
                raise NotSetUp(
                    "There are no AWS credentials.\n"
                    "Set them up (aws configure, or --profile), or run on this computer with --provider=local."
                )
            if not boto.region_name:
                raise NotSetUp("There is no AWS region. Give --region, or set AWS_DEFAULT_REGION.")
            session = _Session(boto)
            session.client("ec2", brief=False)
        except (boto_errors.BotoCoreError, boto_errors.ClientError, ValueError) as error:
            raise SettingsError(f"Cannot use the AWS settings: {error}") from error
        return cls(session, interrupt or Interrupt())

    @property
    def region(self) -> str:
        return self.session.boto.region_name

    @property
    def is_emulated(self) -> bool:
        """Return whether AWS_ENDPOINT_URL leads to something other than AWS."""
        host = urlsplit(self.session.client("ec2", brief=False).meta.endpoint_url).hostname
        return "aws" not in str(host)

    @property
    def brief(self) -> "Aws":
        """Return a connection that gives up soon, for what is only good to know."""
        return replace(self, is_brief=True)

    @property
    def uninterruptible(self) -> "Aws":
        """Return a connection whose calls go on through Ctrl-C, as cleaning up must."""
        return replace(self, interrupt=Interrupt())

    def now(self) -> float:
        """Return the time by AWS's clock, which all computers share."""
        return time.time() + self.session.clock_offset

    def call(
        self,
        action: str,
        *,
        doing: str = "",
        retry_on: Codes = (),
        ignoring: Codes = (),
        target: Target | None = None,
        **params: Any,
    ) -> dict[str, Any]:
        """Return the answer to `action`, which is IAM's name for the call.

        Codes in `retry_on` are retried until EC2 is consistent. Those that start with one of `ignoring` give {}.
        A `target` that is gone or too new gives its NotFound code, although IAM denies the call for want of its tags.
        """
        may_have_worked = False

        def send() -> dict[str, Any]:
            nonlocal may_have_worked
            try:
                return self._send(action, doing, params)
            except AwsError as error:
                may_have_worked |= error.transient and error.code not in THROTTLED
                error.may_have_worked = may_have_worked
                if target and error.code in (denials.UNAUTHORIZED, denials.FORBIDDEN):
                    self._reconsider_denial(error, *target)
                if error.code.startswith(tuple(ignoring)):
                    return {}
                raise

        def is_over(state: Any) -> bool:
            error = state.outcome.exception()
            seconds: float = state.seconds_since_start
            if self.is_brief:
                return seconds > (BRIEF_THROTTLED_SECONDS if error.code in THROTTLED else BRIEF_SECONDS)
            limit = OFFLINE_SECONDS if error.code == OFFLINE else BUSY_SECONDS
            return seconds > (limit if error.transient else CONSISTENCY_SECONDS) and state.attempt_number > 2

        retry = tenacity.retry_if_exception(lambda e: isinstance(e, AwsError) and (e.transient or e.code in retry_on))
        wait = tenacity.wait_random_exponential(multiplier=0.2, min=0.1, max=3)

        def send_patiently() -> dict[str, Any]:
            return dict(retrying(0, self.interrupt, longest_pause=0, retry=retry, wait=wait, stop=is_over)(send))

        asked = {name: value for name, value in params.items() if name != "StartTime"}  # That is always now.
        question = self.session, self.is_brief, action, repr([asked, doing, retry_on, ignoring])
        return self.lookups.get(question, send_patiently)

    def listing(self, action: str, *filters: Any, key: str = "", **params: Any) -> list[Any]:
        """Return the items under `key`, from all pages. Default: what the action describes."""
        key = key or action.partition(":Describe")[2]
        if filters:
            params["Filters"] = filters
        page = self.call(action, **params)
        items = list(page.get(key, []))
        while page.get("NextToken"):
            page = self.call(action, **params, NextToken=page["NextToken"])
            items += page.get(key, [])
        return items

    def _reconsider_denial(self, error: AwsError, kind: Resource, names: Sequence[str]) -> None:
        """Make the error a NotFound if a resource is not listed, or transient while its tags may be on their way."""
        with suppress(CloudError):
            found = self.listing(kind.describe, {"Name": kind.filter_name, "Values": list(names)}, key=kind.key)
            if sum(len(item["Instances"]) if kind == INSTANCE else 1 for item in found) < len(names):
                error.code = kind.not_found
                error.args = (f"EC2 does not list {', '.join(names)}, which may be too new. Try again in a minute.",)
                return
        now = time.monotonic()
        error.transient = now - max(self.session.first_denied.setdefault(name, now) for name in names) < TAG_SECONDS

    def _send(self, action: str, doing: str, params: dict[str, Any]) -> dict[str, Any]:
        service, operation = action.split(":")
        method = xform_name(operation)
        try:
            answer: dict[str, Any] = getattr(self.session.client(service, brief=self.is_brief), method)(**params)
        # RuntimeError is botocore's word for credentials that it knows to have expired.
        except (boto_errors.ClientError, boto_errors.BotoCoreError, ResponseParserError, RuntimeError) as error:
            raise _explain(error, action, doing or method.replace("_", " ")) from error
        with suppress(KeyError, ValueError):
            sent = parsedate_to_datetime(answer["ResponseMetadata"]["HTTPHeaders"]["date"])
            self.session.clock_offset = sent.timestamp() - time.time()
        return answer


def _explain(error: Exception, action: str, doing: str) -> AwsError:
    if isinstance(error, boto_errors.ClientError):
        details = error.response.get("Error", {})
        code = details.get("Code", "")
        reason = f"{denials.ENCODED_PART.sub('', details.get('Message') or '')[:LONGEST_REASON]} ({code})"
        is_server_error = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
        transient = code in THROTTLED or (is_server_error and code not in NO_CAPACITY)
    else:
        transient = isinstance(error, NETWORK_ERRORS)
        code = OFFLINE if transient else ""
        reason = str(error)[:LONGEST_REASON]
    advice = ADVICE.get(code, "")
    if code in denials.DENIED:
        code, advice = denials.explain(code, reason, action)
    explained = AwsError(f"Could not {doing}: {reason}\n{advice}".rstrip())
    explained.code = code
    explained.reason = reason
    explained.transient = transient
    return explained


@contextmanager
def optional(report: Listener, consequence: str) -> Iterator[None]:
    """Report the consequence and go on if the block's look-up is denied, or its answer is missing or malformed."""
    try:
        yield
    except CloudError as error:
        report(Alert(f"{consequence} {' '.join(str(error).splitlines())}"))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        report(Alert(f"{consequence} AWS gave no usable answer."))
