"""What a model takes, and how a batch becomes requests that it accepts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .errors import ModelError

USUAL_SIDE = 224
"""This serves a model that takes images of any size."""
VGG_MEANS = {1: [128], 3: [123, 117, 104]}


class ImageSize(NamedTuple):
    height: int
    width: int
    channels: int


class Input(NamedTuple):
    name: str
    datatype: str
    dtype: Any
    shape: tuple[int, ...]
    """The shape of one image or sample."""
    channels_first: bool | None
    """None if it is no image."""

    @property
    def image_size(self) -> ImageSize:
        sizes = (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)
        return ImageSize(*sizes[:3])


class Model:
    """`config` and `metadata` are the server's, as JSON."""

    def __init__(self, config: dict[str, Any], metadata: dict[str, Any], dtype_of: Any) -> None:
        self.name: str = metadata["name"]
        self.output: str = metadata["outputs"][0]["name"]
        self.largest_batch = int(config.get("max_batch_size", 0))
        self.caches = bool(config.get("response_cache", {}).get("enable"))
        kinds = {group.get("kind", "").removeprefix("KIND_") for group in config.get("instance_group", [])}
        self.runs_on = "+".join(sorted(kinds)) or None
        formats = {item["name"]: item.get("format", "") for item in config.get("input", [])}
        shapes = [[int(size) for size in item["shape"]] for item in metadata["inputs"]]
        # A model that does not batch may still have an axis for its one image.
        self._has_axis = bool(self.largest_batch) or all(len(shape) == 4 for shape in shapes)
        if not self.largest_batch and self._has_axis and (fixed := max(shape[0] for shape in shapes)) > 1:
            raise ModelError(f"{self.name} takes exactly {fixed} images in each request. Give it a max_batch_size.")
        self.inputs = [
            self._input(item, shape[self._has_axis :], formats.get(item["name"], ""), dtype_of(item["datatype"]))
            for item, shape in zip(metadata["inputs"], shapes)
        ]

    @property
    def sample_bytes(self) -> int:
        return sum(int(np.prod(item.shape)) * np.dtype(item.dtype).itemsize for item in self.inputs)

    def image_size(self, scaling: str) -> ImageSize:
        first = self.inputs[0]
        if len(self.inputs) > 1 or (first.channels_first is None and len(first.shape) != 2):
            shapes = ", ".join(f"{item.name} {list(item.shape)}" for item in self.inputs)
            raise ModelError(
                f"{self.name} does not take one image, but {shapes}. Leave out IMAGES for synthetic input."
            )
        if scaling != "NONE" and np.dtype(first.dtype).kind in "iub":
            raise ModelError(f"{self.name} takes {first.datatype}, which cannot hold {scaling} scaling. Use -s NONE.")
        return first.image_size

    def tensors(self, pixels: Any, scaling: str) -> list[Any]:
        """Return the input, from bytes by image, row, column and channel."""
        (wanted,) = self.inputs
        if scaling == "INCEPTION":
            pixels = pixels / np.float32(127.5) - 1
        elif scaling == "VGG":
            pixels = pixels - np.array(VGG_MEANS[pixels.shape[-1]], np.float32)
        pixels = pixels.transpose(0, 3, 1, 2) if wanted.channels_first else pixels
        return [np.ascontiguousarray(pixels, wanted.dtype).reshape(len(pixels), *wanted.shape)]

    def synthetic(self, count: int) -> list[Any]:
        """Return random inputs. Whole numbers are 0, which is also a valid index."""
        random = np.random.default_rng(0)
        return [random.random((count, *item.shape), np.float32).astype(item.dtype) for item in self.inputs]

    def split(self, tensors: list[Any]) -> list[list[Any]]:
        """Return the tensors of each request. Together they hold every image of the batch."""
        step = self.largest_batch or 1
        starts = range(0, len(tensors[0]), step)
        return [[tensor[at : at + step] if self._has_axis else tensor[at] for tensor in tensors] for at in starts]

    def _input(self, described: dict[str, Any], shape: list[int], layout: str, dtype: Any) -> Input:
        name, channels_first = described["name"], None
        if len(shape) == 3 and (shape[0] in VGG_MEANS or shape[2] in VGG_MEANS):
            channels_first = {"FORMAT_NCHW": True, "FORMAT_NHWC": False}.get(layout, shape[2] not in VGG_MEANS)
            shape = [USUAL_SIDE if size < 0 else size for size in shape]
        if described["datatype"] == "BYTES" or dtype is None or min(shape, default=0) < 0:
            raise ModelError(
                f"The input {name} of {self.name} is {described['datatype']} {shape}. "
                "Only numbers in a fixed shape, or images, can be made for it."
            )
        return Input(name, described["datatype"], dtype, tuple(shape), channels_first)
