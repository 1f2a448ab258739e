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
        None, "Triton's models: a folder, s3://BUCKET/PREFIX or node:PATH", path="data"
    )
    models: tuple[str, ...] = setting((), "those to measure, parted by commas; all unless given", commas=True)
    batch_sizes: tuple[int, ...] = setting((), "images in a batch, parted by commas; 1 unless given", commas=True)
    concurrency: tuple[int, ...] = setting(
        (), "batches under way at once, parted by commas; 1 unless given", commas=True
    )
    images: str | None = setting(
        None, "a file, a folder, s3://BUCKET/PREFIX or node:PATH; synthetic unless given", path="data"
    )
    scaling: Literal["NONE", "INCEPTION", "VGG"] = setting("NONE", "how the pixels are scaled")
    classes: int = setting(0, "how many top classes to show for the first images", ge=0)
    passes: int = setting(4, "timed passes over the images", ge=1)
    protocol: Literal["http", "grpc"] | None = setting(None, "http, or what `url` says, unless given")
    url: str | None = setting(None, "HOST:PORT of a Triton that runs already, to measure from this computer")
    server_command: str | None = setting(None, "an installed tritonserver, with any flags; a container unless given")
