"""Who calls AWS, in a form that stays the same from one of their logins to the next."""

import os
import re
from typing import NamedTuple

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


def find_caller(aws: Aws) -> Caller:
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
    """The profile that the environment selects. Keys in the environment beat AWS_PROFILE."""
    return None if os.environ.get("AWS_ACCESS_KEY_ID") else os.environ.get("AWS_PROFILE")
