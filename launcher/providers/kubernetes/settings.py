"""The settings of the Kubernetes provider."""

from dataclasses import dataclass

from launcher.settings.declaration import Pairs, setting
from launcher.settings.groups import ContainerSettings


@dataclass(frozen=True)
class KubernetesSettings(ContainerSettings):
    """Kubernetes"""

    kubeconfig: str | None = setting(None, "kubeconfig file; $KUBECONFIG, ~/.kube/config or this pod's unless given")
    context: str | None = setting(None, "its context; the current one unless given")
    namespace: str | None = setting(None, "namespace; the context's unless given")
    cpu: str | None = setting(None, "cores that each pod requests, such as 4 or 500m")
    memory: str | None = setting(None, "memory that each pod requests and may use, such as 16Gi")
    ps_cpu: str | None = setting(None, "the same for a parameter server; `cpu` unless given")
    ps_memory: str | None = setting(None, "the same for a parameter server; `memory` unless given")
    gpu_resource: str | None = setting(None, "name of the GPUs' resource; nvidia.com/gpu unless given")
    gpu_units: int | None = setting(
        None, "how much of it a worker or copy requests; num_gpus, or for vgpu tenths of a GPU, unless given", ge=1
    )
    node_selector: Pairs = setting((), "KEY=VALUE, a label that the pods' machines must have; repeatable")
    toleration: tuple[str, ...] = setting((), "KEY[=VALUE][:EFFECT], a taint that the pods tolerate; repeatable")
    volume: tuple[str, ...] = setting((), "pvc|host|secret|configmap:SOURCE:PATH[:ro], to mount; repeatable")
    pull_secret: tuple[str, ...] = setting((), "Secret with the login for the image's registry; repeatable")
    service_account: str | None = setting(None, "service account of the pods, such as one that may use S3")
