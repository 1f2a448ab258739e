"""Triton, the same over HTTP and gRPC."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from .errors import FatalError, ModelError
from .models import Model

MOST_READINGS = 5
SETTLING_SECONDS = 0.15


class Server:
    """Any thread may use it, and gets a connection of its own."""

    def __init__(self, url: str, protocol: str, answer_seconds: float) -> None:
        scheme, _, self._address = url.rstrip("/").rpartition("://")
        self._api = import_module(f"tritonclient.{protocol}")
        self._protocol = protocol
        is_http = protocol == "http"
        self._options: dict[str, Any] = {"ssl": scheme.endswith("s")}
        self._options.update({"network_timeout": answer_seconds} if is_http else {})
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
            yield Model(config.get("config", config), metadata, triton_to_np_dtype)
        finally:
            with suppress(Exception):
                if loads:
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
        """Return the requests for one batch, ready to be sent any number of times."""

        def encoded(wanted: Any, tensor: Any) -> Any:
            return self._api.InferInput(wanted.name, list(tensor.shape), wanted.datatype).set_data_from_numpy(tensor)

        return [list(map(encoded, model.inputs, part)) for part in model.split(tensors)]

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
