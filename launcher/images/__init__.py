"""Builds of the image that nodes boot."""

from launcher.providers.ec2.settings import RecipeSettings
from launcher.settings.declaration import names_in
from launcher.settings.groups import AccessSettings, LimitSettings

BUILD_SETTINGS = (
    *names_in(RecipeSettings, AccessSettings, LimitSettings),
    *("worker_type", "region", "profile", "zone", "subnet", "key_name", "security_group"),
    *("disk_gb", "instance_profile", "tags", "owner", "env", "device", "start_timeout", "quiet", "image"),
)
"""The settings of `ami build`."""
