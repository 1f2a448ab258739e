"""The settings of inference."""

from dataclasses import dataclass
from typing import Literal

from launcher.settings.declaration import setting

TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.08-py3"
CLIENT_HOME = "launcher-client"
CLIENT_PYTHON = f"~/{CLIENT_HOME}/bin/python"
"""The inference client's Python, which is installed on the node."""


@dataclass(frozen=True)
class InferSettings:
    """Inference"""

    model_repository: str | None = setting(
        None, "Triton model repository: a folder, s3://BUCKET/PREFIX or node:PATH", path="data"
    )
    models: tuple[str, ...] = setting((), "comma-separated models to measure", "all", commas=True)
    batch_sizes: tuple[int, ...] = setting((), "comma-separated batch sizes", "1", commas=True)
    concurrency: tuple[int, ...] = setting((), "comma-separated numbers of batches in flight", "1", commas=True)
    images: str | None = setting(
        None, "input images: a file, a folder, s3://BUCKET/PREFIX or node:PATH", "synthetic", path="data"
    )
    scaling: Literal["NONE", "INCEPTION", "VGG"] = setting("NONE", "pixel scaling")
    classes: int = setting(0, "number of top classes to show for the first images", ge=0)
    passes: int = setting(4, "number of timed passes over the images", ge=1)
    protocol: Literal["http", "grpc"] | None = setting(None, "protocol of the client", "what `url` says, else http")
    url: str | None = setting(None, "HOST:PORT of a running Triton, to measure from this computer")
    server_command: str | None = setting(None, "command that starts an installed tritonserver", "run it in a container")
