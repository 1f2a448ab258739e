"""Builds of the image that nodes boot."""

from collections.abc import Mapping
from typing import Any

from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import names_in
from launcher.settings.groups import AccessSettings, JobSettings, LimitSettings
from launcher.types import Framework
from launcher.workloads.registry import WORKLOADS

_BUILDER = ("worker_type", "region", "profile", "zone", "subnet", "key_name", "security_group")
_OTHERS = ("disk_gb", "instance_profile", "tags", "owner", "env", "device", "start_timeout", "quiet", "image")
BUILD_SETTINGS = ("workload", *names_in(RecipeSettings, AccessSettings, LimitSettings), *_BUILDER, *_OTHERS)
"""The settings of `ami build`."""


def framework_for(values: Mapping[str, Any]) -> Framework:
    """Return what an image must have for the workload in these checked values."""
    return WORKLOADS[values.get("workload", JobSettings.workload)].framework
