"""What the launcher asks about an AWS account outside any run: who the caller is, and which regions there are.

The provider's spec refers to this module, so it must load without boto3.
"""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from launcher.errors import LauncherError
from launcher.settings.groups import AwsSettings

if TYPE_CHECKING:
    from launcher.providers.ec2.api import Aws

SSO_ROLE = "AWSReservedSSO_"
INSTANCE_ID = re.compile(r"i-[0-9a-f]{8,17}")
TOOL_SESSION = re.compile(r"(botocore-session|aws-(\w+-)?sdk)\b.*")
GENERATED = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # A UUID.
    r"|(?<![0-9a-z])(?=[a-z]*[0-9])[0-9a-z]{16,}"  # A random word.
    r"|20\d\d-?[01]\d-?[0-3]\d([T_-][\d.-]+Z?)?(?!\d)|\d{10,}",  # A date, or a time in seconds or less.
    re.IGNORECASE,
)


class Caller(NamedTuple):
    account: str
    identity: str
    """It stays the same from one of their logins to the next."""


def find_caller(aws: "Aws") -> Caller:
    answer = aws.call("sts:GetCallerIdentity", doing="learn your AWS identity")
    return Caller(answer["Account"], identity_of(answer["Arn"]))


def identity_of(arn: str) -> str:
    """Keep the parts of an ARN that name a person, and drop those that a tool makes up for each session."""
    kind, *path = arn.split(":", 5)[5].split("/")
    if kind != "assumed-role":
        return "/".join([kind, *path[-1:]])
    role, session = path[0], path[-1]
    if role.startswith(SSO_ROLE):  # One person has a role for each permission set.
        return f"sso/{session}"
    if not ("@" in session or INSTANCE_ID.fullmatch(session)):
        session = "" if TOOL_SESSION.fullmatch(session) else GENERATED.sub("", session).strip("-_.")
    return "/".join(filter(None, ["role", role, session]))


def ambient_profile() -> str | None:
    """Return the profile that the environment selects. Keys in the environment beat AWS_PROFILE."""
    return None if os.environ.get("AWS_ACCESS_KEY_ID") else os.environ.get("AWS_PROFILE")


def regions(values: Mapping[str, Any]) -> list[str]:
    return sorted(region["RegionName"] for region in _connect(values).listing("ec2:DescribeRegions"))


def without_foreign_profile(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the saved profile if AWS_PROFILE is that of another person in the account, who must not act as them."""
    usable = dict(saved)
    if saved.get("profile") and ambient_profile() not in (None, saved["profile"]):
        theirs = _caller_if_known(saved)
        ours = _caller_if_known({**saved, "profile": None})
        if theirs and ours and theirs.account == ours.account and theirs != ours:
            del usable["profile"]
    return usable


def caller_identity(values: Mapping[str, Any]) -> str | None:
    caller = _caller_if_known(values)
    return caller.identity if caller else None


def _caller_if_known(values: Mapping[str, Any]) -> Caller | None:
    try:
        return find_caller(_connect(values).brief)
    except LauncherError:
        return None


def _connect(values: Mapping[str, Any]) -> "Aws":
    from launcher.providers.ec2.api import Aws

    return Aws.connect(AwsSettings(region=values.get("region"), profile=values.get("profile")))
