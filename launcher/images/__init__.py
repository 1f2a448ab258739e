"""Builds of the image that nodes boot."""

from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import names_in
from launcher.settings.groups import AccessSettings, LimitSettings

_BUILDER = ("worker_type", "region", "profile", "zone", "subnet", "key_name", "security_group")
_OTHERS = ("disk_gb", "instance_profile", "tags", "owner", "env", "device", "start_timeout", "quiet", "image")
BUILD_SETTINGS = (*names_in(RecipeSettings, AccessSettings, LimitSettings), *_BUILDER, *_OTHERS)
"""The settings of `ami build`."""
