"""Nodes as EC2 instances, known by their tags alone."""

from launcher.providers.ec2 import account
from launcher.providers.ec2.settings import Ec2Settings, RecipeSettings
from launcher.providers.spec import ProviderSpec
from launcher.settings.groups import AccessSettings, LimitSettings
from launcher.settings.volumes import VolumeSettings

SPEC = ProviderSpec(
    name="ec2",
    title="EC2",
    provider="launcher.providers.ec2.provider:Ec2Provider",
    settings=(Ec2Settings, RecipeSettings, LimitSettings, AccessSettings, VolumeSettings),
    default_owner=lambda: "",  # The provider takes the user name, and adds the caller's AWS identity.
    located_by=("region", "profile"),
    region_settings=("region",),
    regions=account.regions,
    usable_settings=account.without_foreign_profile,
    caller_identity=account.caller_identity,
    alternatives={
        "worker_type": lambda node: node.type if node.name.startswith("worker/") else None,
        "region": lambda node: node.region,
    },
    has_prices=True,
    # Four unlike machines come first. The others stand in where a region or a quota lacks those.
    proposed_types=(
        *("g6.xlarge", "g6e.xlarge", "g5.12xlarge", "p4d.24xlarge"),
        *("g5.xlarge", "g4dn.xlarge", "g6e.12xlarge", "p5.48xlarge"),
    ),
    powers_off=True,
)
