"""Triton, the same over HTTP and gRPC: what its models take, and how a batch becomes requests that they accept."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from .errors import FatalError, ModelError

USUAL_SIDE = 224
"""This serves a model that takes images of any size."""
VGG_MEANS = {1: [128], 3: [123, 117, 104]}
CHANNELS_FIRST = {"FORMAT_NCHW": True, "FORMAT_NHWC": False}
MOST_READINGS = 5
SETTLING_SECONDS = 0.15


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


class Model:
    """`config` and `metadata` are the server's, as JSON."""

    def __init__(self, config: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.name: str = metadata["name"]
        self.output: str = metadata["outputs"][0]["name"]
        self.largest_batch = int(config.get("max_batch_size", 0))
        self.caches = bool(config.get("response_cache", {}).get("enable"))
        kinds = {group.get("kind", "").removeprefix("KIND_") for group in config.get("instance_group", [])}
        self.runs_on = "+".join(sorted(kinds)) or None
        formats = {item["name"]: item.get("format", "") for item in config.get("input", [])}
        shapes = [[int(size) for size in item["shape"]] for item in metadata["inputs"]]
        # A model that does not batch may still have an axis for its one image.
        self.has_batch_axis = bool(self.largest_batch) or all(len(shape) == 4 for shape in shapes)
        if not self.largest_batch and self.has_batch_axis and (fixed := max(shape[0] for shape in shapes)) > 1:
            raise ModelError(f"{self.name} takes exactly {fixed} images in each request. Give it a max_batch_size.")
        if self.has_batch_axis:
            shapes = [shape[1:] for shape in shapes]
        self.inputs = [self._input(item, shape, formats) for item, shape in zip(metadata["inputs"], shapes)]
        self.sample_bytes = sum(int(np.prod(item.shape)) * np.dtype(item.dtype).itemsize for item in self.inputs)

    def image_size(self, scaling: str) -> ImageSize:
        first = self.inputs[0]
        if len(self.inputs) > 1 or (first.channels_first is None and len(first.shape) != 2):
            shapes = ", ".join(f"{item.name} {list(item.shape)}" for item in self.inputs)
            raise ModelError(
                f"{self.name} does not take one image, but {shapes}. Leave out IMAGES for synthetic input."
            )
        if scaling != "NONE" and np.dtype(first.dtype).kind in "iub":
            raise ModelError(f"{self.name} takes {first.datatype}, which cannot hold {scaling} scaling. Use -s NONE.")
        sizes = (*first.shape[1:], first.shape[0]) if first.channels_first else (*first.shape, 1)
        return ImageSize(*sizes[:3])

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

    def _input(self, described: dict[str, Any], shape: list[int], formats: dict[str, str]) -> Input:
        name, datatype = described["name"], described["datatype"]
        dtype = triton_to_np_dtype(datatype)
        channels_first = None
        if len(shape) == 3 and (shape[0] in VGG_MEANS or shape[2] in VGG_MEANS):
            channels_first = CHANNELS_FIRST.get(formats.get(name, ""), shape[2] not in VGG_MEANS)
            shape = [USUAL_SIDE if size < 0 else size for size in shape]
        if datatype == "BYTES" or dtype is None or min(shape, default=0) < 0:
            raise ModelError(
                f"The input {name} of {self.name} is {datatype} {shape}. "
                "Only numbers in a fixed shape, or images, can be made for it."
            )
        return Input(name, datatype, dtype, tuple(shape), channels_first)


class Server:
    """Any thread may use it, and gets a connection of its own."""

    def __init__(self, url: str, protocol: str, answer_seconds: float) -> None:
        scheme, _, self._address = url.rstrip("/").rpartition("://")
        self._api = import_module(f"tritonclient.{protocol}")
        self._protocol = protocol
        is_http = protocol == "http"
        self._options: dict[str, Any] = {"ssl": scheme.endswith("s")}
        if is_http:
            self._options["network_timeout"] = answer_seconds
        self._timeout = {} if is_http else {"client_timeout": answer_seconds}
        self._as_json = {} if is_http else {"as_json": True, **self._timeout}
        self._clients: dict[threading.Thread, Any] = {}

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_live():
            if time.monotonic() > deadline:
                raise FatalError(f"No Triton answers {self._protocol} at {self._address} after {seconds:g} s.")
            time.sleep(0.1)

    def model_names(self) -> list[str] | None:
        """Return the server's models, or None if it does not list them."""
        with suppress(ModelError), self._explained("list the models"):
            index = self._client.get_model_repository_index(**self._as_json)
            return sorted({model["name"] for model in (index.get("models", []) if self._as_json else index)})
        return None

    @contextmanager
    def model(self, name: str, *, may_load: bool) -> Iterator[Model]:
        """Yield the model. If it had to be loaded, unload it afterwards, so that the next has the machine alone."""
        with self._explained(f"load the model {name}"):
            loads = not self._client.is_model_ready(name, **self._timeout)
            if loads and not may_load:
                raise ModelError(f"The server has not loaded the model {name}, or could not. Its log says why.")
            if loads:
                self._client.load_model(name, **self._timeout)
        try:
            with self._explained(f"describe the model {name}"):
                config = self._client.get_model_config(name, **self._as_json)
                metadata = self._client.get_model_metadata(name, **self._as_json)
            yield Model(config.get("config", config), metadata)
        finally:
            if loads:
                with suppress(Exception):
                    self._client.unload_model(name, **self._timeout)

    def count(self, model: Model) -> int | None:
        """Return how many images the server has answered, by its own statistics."""
        found = None
        # It counts a request only after answering it, so read until the figure stands still.
        with suppress(ModelError), self._explained("read the statistics"):
            for _ in range(MOST_READINGS):
                versions = self._client.get_inference_statistics(model.name, **self._as_json)["model_stats"]
                earlier, found = found, sum(int(version.get("inference_count", 0)) for version in versions)
                if found == earlier:
                    break
                time.sleep(SETTLING_SECONDS)
        return found

    def requests(self, model: Model, tensors: list[Any]) -> list[list[Any]]:
        """Return the requests that together hold one batch, ready to be sent any number of times."""

        def encoded(wanted: Input, tensor: Any, start: int) -> Any:
            part = tensor[start : start + step] if model.has_batch_axis else tensor[start]
            return self._api.InferInput(wanted.name, list(part.shape), wanted.datatype).set_data_from_numpy(part)

        step = model.largest_batch or 1
        starts = range(0, len(tensors[0]), step)
        return [[encoded(wanted, tensor, start) for wanted, tensor in zip(model.inputs, tensors)] for start in starts]

    def infer(self, model: Model, request: list[Any], **options: Any) -> Any:
        with self._explained(f"run the model {model.name}"):
            return self._client.infer(model.name, request, **options, **self._timeout)

    def top_classes(self, model: Model, request: list[Any], count: int) -> list[str]:
        """Return the top classes for a request with one image."""
        answer = self.infer(model, request, outputs=[self._api.InferRequestedOutput(model.output, class_count=count)])
        found = (text.decode(errors="replace").split(":", 2) for text in answer.as_numpy(model.output).flat)
        return [f"{(label or [f'class {index}'])[0]} ({float(score):.3g})" for score, index, *label in found]

    @property
    def _client(self) -> Any:
        if (thread := threading.current_thread()) not in self._clients:
            self._clients[thread] = self._api.InferenceServerClient(self._address, **self._options)
        return self._clients[thread]

    def _is_live(self) -> bool:
        try:
            return bool(self._client.is_server_live(**self._timeout))
        except Exception:
            del self._clients[threading.current_thread()]  # gRPC would wait ever longer before it calls again.
            return False

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:
            reason = error.message() if isinstance(error, InferenceServerException) else repr(error)
            if "imeout" in reason or "Deadline" in reason:
                raise FatalError(f"The server did not {doing} within --stall_timeout.") from error
            if not self._is_live():
                raise FatalError(f"The server at {self._address} stopped answering when asked to {doing}.") from error
            raise ModelError(f"The server could not {doing}: {reason}") from error
