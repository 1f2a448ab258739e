"""The owner of a run that was given none. On EC2 the setting stays empty, and the provider adds who AWS says calls."""

import getpass
import os
from collections.abc import Mapping
from typing import Any


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid{os.getuid()}"


def default_owner(values: Mapping[str, Any]) -> str:
    return "" if values.get("provider", "ec2") == "ec2" else user_name()


def with_default_owner(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Take a stored owner that is the user name for the default. As a given one it would reach a namesake's nodes."""
    return {**stored, "owner": default_owner(stored)} if stored.get("owner") == user_name() else dict(stored)
