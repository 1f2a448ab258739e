"""Nodes as the pods of Indexed Jobs."""

from launcher.providers.kubernetes.settings import KubernetesSettings
from launcher.providers.spec import ProviderSpec
from launcher.settings.groups import LimitSettings

SPEC = ProviderSpec(
    name="kubernetes",
    provider="launcher.providers.kubernetes.provider:KubernetesProvider",
    settings=(KubernetesSettings, LimitSettings),
    located_by=("kubeconfig", "context", "namespace"),
    region_settings=("context", "namespace"),
    node_kind="container",
    powers_off=True,
)
