"""Every model, batch size and concurrency in turn. Each result is printed and written as soon as it is known."""

from __future__ import annotations

import difflib
import json
import math
from argparse import Namespace
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from . import tables
from .errors import FatalError, ModelError
from .images import Images
from .models import Model
from .passes import LoadGenerator
from .server import Server

MARK = "launcher-measurement: "
IMAGES_CLASSIFIED = 3
FEW_BATCHES = 20
URL_SECONDS = 10
"""A server that already runs has no reason to be late."""


class Session:
    def __init__(self, flags: Namespace) -> None:
        self._flags, self._folder = flags, Path(flags.tables)
        self._folder.mkdir(exist_ok=True)
        self._images = Images(Path(flags.images), self._folder.parent) if flags.images else None
        self._server = Server(flags.url, flags.protocol, flags.stall_timeout)
        self._measurements: list[dict[str, Any]] = []

    def run(self) -> None:
        flags = self._flags
        errors: list[str] = []
        self._server.wait(flags.start_timeout if flags.owns_server else URL_SECONDS)
        for name in self._model_names():
            try:
                with self._server.model(name, may_load=flags.owns_server) as model:
                    self._describe(model)
                    for batch, concurrency in product(flags.batch_sizes, flags.concurrency):
                        try:
                            self._measure(model, batch, concurrency)
                        except ModelError as error:
                            _warn(errors, f"At batch size {batch}: {error}")
            except ModelError as error:
                _warn(errors, str(error))
        if len(errors) > 1:
            raise FatalError(f"{errors[0]} ({len(errors) - 1} more such errors are in the log.)")
        if errors:
            raise FatalError(errors[0])

    def _model_names(self) -> list[str]:
        wanted, known = self._flags.models, self._server.model_names()
        if not (wanted or known):
            raise FatalError("The server lists no models. Check the repository, or name them with -m.")
        if known is not None and (unknown := [name for name in wanted if name not in known]):
            close = difflib.get_close_matches(unknown[0], known, 1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise FatalError(f"The server has no model {unknown[0]}.{hint} It has: {', '.join(known or ['none'])}.")
        return list(wanted or known or [])

    def _describe(self, model: Model) -> None:
        inputs = ", ".join(f"{item.name} {item.datatype} {list(item.shape)}" for item in model.inputs)
        batching = f"up to {model.largest_batch} in a request" if model.largest_batch else "one in each request"
        print(f"{model.name}: {inputs}; {batching}; on {model.runs_on or 'an unknown device'}")
        if model.caches:
            raise ModelError(f"{model.name} has a response cache, which would answer in its place. Turn that off.")
        if self._images:
            self._images.prepare(model.image_size(self._flags.scaling))
        if not self._flags.classes:
            return
        names = self._images.names if self._images else ["synthetic input"]
        for index, name in enumerate(names[:IMAGES_CLASSIFIED]):
            (request,) = self._server.requests(model, self._tensors(model, index, 1))
            print(f"  {name}: {', '.join(self._server.top_classes(model, request, self._flags.classes))}")

    def _tensors(self, model: Model, start: int, count: int) -> list[Any]:
        if not self._images:
            return model.synthetic(count)
        return model.tensors(self._images.pixels(range(start, start + count)), self._flags.scaling)

    def _measure(self, model: Model, batch: int, concurrency: int) -> None:
        flags, server = self._flags, self._server
        images = len(self._images.names) if self._images else None
        tensors = partial(self._tensors, model, count=batch)
        with closing(LoadGenerator(server, model, batch, concurrency, images, tensors)) as load:
            batches = load.warm_up(flags.num_warmup_batches)
            before = server.count(model)
            passes = [load.time_pass(flags.num_batches or batches) for _ in range(flags.passes)]
            after = server.count(model)
        found = {
            "model": model.name,
            "batch_size": batch,
            "concurrency": concurrency,
            **tables.figures(passes, batch),
            "server_images": None if before is None or after is None else after - before,
            "requests_per_batch": math.ceil(batch / (model.largest_batch or 1)),
            "input": " ".join("x".join(map(str, item.shape)) for item in model.inputs),
            "runs_on": model.runs_on,
        }
        self._measurements.append(found)
        suffix = "" if concurrency == 1 or len(flags.concurrency) == 1 else f"_c{concurrency}"
        tables.write_passes(self._folder / f"{model.name}_{batch}{suffix}", passes, batch)
        tables.write_summary(self._folder, self._measurements)
        print(f"{MARK}{json.dumps(found)}")
        rate = f"{found['images_per_sec']:.1f} images/sec, p50 {found['p50_ms']:.1f} ms, p99 {found['p99_ms']:.1f} ms"
        print(f"{model.name}, batch {batch}, concurrency {concurrency}: {rate}")
        if (timed := sum(map(len, passes))) < FEW_BATCHES:
            print(f"WARNING: that is rough, with only {timed} timed batches. Raise --num_batches.")
        if found["server_images"] not in (None, found["images"]):
            counts = f"{found['server_images']} images, not {found['images']}"
            print(f"WARNING: the server counted {counts}. Others may be using it, or it may be one of several.")


def _warn(errors: list[str], message: str) -> None:
    errors.append(message)
    print(f"WARNING: {message}")
