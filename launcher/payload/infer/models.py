"""What a model takes, and how a batch becomes requests that it accepts."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .errors import Refusal

USUAL_SIDE = 224
"""For a model that takes images of any size."""
VGG_MEANS = {1: [128], 3: [123, 117, 104]}


class Picture(NamedTuple):
    height: int
    width: int
    channels: int


class Input(NamedTuple):
    name: str
    datatype: str
    dtype: Any
    shape: tuple[int, ...]
    """Of one image or sample."""
    channels_first: bool | None
    """None if it is no image."""

    @property
    def picture(self) -> Picture:
        sizes = (*self.shape[1:], self.shape[0]) if self.channels_first else (*self.shape, 1)
        return Picture(*sizes[:3])


class Model:
    """`config` and `metadata` are the server's, as JSON."""

    def __init__(self, config: dict[str, Any], metadata: dict[str, Any], dtype_of: Any) -> None:
        self.name: str = metadata["name"]
        self.output: str = metadata["outputs"][0]["name"]
        self.largest_batch = int(config.get("max_batch_size", 0))
        self.caches = bool(config.get("response_cache", {}).get("enable"))
        kinds = {group.get("kind", "").removeprefix("KIND_") for group in config.get("instance_group", [])}
        self.runs_on = "+".join(sorted(kinds)) or None
        formats = {each["name"]: each.get("format", "") for each in config.get("input", [])}
        shapes = [[int(size) for size in each["shape"]] for each in metadata["inputs"]]
        # A model that does not batch may still have an axis for its one image.
        self._has_axis = bool(self.largest_batch) or all(len(shape) == 4 for shape in shapes)
        if not self.largest_batch and self._has_axis and (fixed := max(shape[0] for shape in shapes)) > 1:
            raise Refusal(f"{self.name} takes exactly {fixed} images in each request. Give it a max_batch_size.")
        self.inputs = [
            self._input(each, shape[self._has_axis :], formats.get(each["name"], ""), dtype_of(each["datatype"]))
            for each, shape in zip(metadata["inputs"], shapes)
        ]

    @property
    def sample_bytes(self) -> int:
        return sum(int(np.prod(each.shape)) * np.dtype(each.dtype).itemsize for each in self.inputs)

    def picture(self, scaling: str) -> Picture:
        first = self.inputs[0]
        if len(self.inputs) > 1 or (first.channels_first is None and len(first.shape) != 2):
            shapes = ", ".join(f"{each.name} {list(each.shape)}" for each in self.inputs)
            raise Refusal(f"{self.name} does not take one image, but {shapes}. Leave out IMAGES for synthetic input.")
        if scaling != "NONE" and np.dtype(first.dtype).kind in "iub":
            raise Refusal(f"{self.name} takes {first.datatype}, which cannot hold {scaling} scaling. Use -s NONE.")
        return first.picture

    def tensors(self, pixels: Any, scaling: str) -> list[Any]:
        """From bytes by image, row, column and channel."""
        (wanted,) = self.inputs
        if scaling == "INCEPTION":
            pixels = pixels / np.float32(127.5) - 1
        elif scaling == "VGG":
            pixels = pixels - np.array(VGG_MEANS[pixels.shape[-1]], np.float32)
        pixels = pixels.transpose(0, 3, 1, 2) if wanted.channels_first else pixels
        return [np.ascontiguousarray(pixels, wanted.dtype).reshape(len(pixels), *wanted.shape)]

    def synthetic(self, count: int) -> list[Any]:
        """Whole numbers are 0, which is also a valid index."""
        random = np.random.default_rng(0)
        return [random.random((count, *each.shape), np.float32).astype(each.dtype) for each in self.inputs]

    def split(self, tensors: list[Any]) -> list[list[Any]]:
        """The tensors of each request. Together they hold every image of the batch."""
        step = self.largest_batch or 1
        starts = range(0, len(tensors[0]), step)
        return [[each[at : at + step] if self._has_axis else each[at] for each in tensors] for at in starts]

    def _input(self, described: dict[str, Any], shape: list[int], layout: str, dtype: Any) -> Input:
        name, channels_first = described["name"], None
        if len(shape) == 3 and (shape[0] in VGG_MEANS or shape[2] in VGG_MEANS):
            channels_first = {"FORMAT_NCHW": True, "FORMAT_NHWC": False}.get(layout, shape[2] not in VGG_MEANS)
            shape = [USUAL_SIDE if size < 0 else size for size in shape]
        if described["datatype"] == "BYTES" or dtype is None or min(shape, default=0) < 0:
            raise Refusal(
                f"The input {name} of {self.name} is {described['datatype']} {shape}. "
                "Only numbers in a fixed shape, or images, can be made for it."
            )
        return Input(name, described["datatype"], dtype, tuple(shape), channels_first)
