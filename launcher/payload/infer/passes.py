"""One measurement: a warm-up, and timed passes. The clock runs only while requests are under way."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from .models import Model
from .server import Server

WINDOW_BYTES = 512 * 2**20
"""So much is encoded ahead of the clock."""
BATCHES_FOR_EACH_SENDER = 16
"""A pass has at least so many. With fewer, most of it would run below the concurrency."""
SYNTHETIC_SECONDS = 2
FEWEST_SYNTHETIC, MOST_SYNTHETIC = 10, 20_000
REPORT_SECONDS = 15


class Timing(NamedTuple):
    ended: float
    """Seconds since its pass began."""
    seconds: float


class LoadGenerator:
    """`tensors` gives the batch that starts at an image, of which there are `images`; None if they are synthetic."""

    def __init__(
        self,
        server: Server,
        model: Model,
        batch: int,
        concurrency: int,
        images: int | None,
        tensors: Callable[[int], Any],
    ) -> None:
        self._server = server
        self._model = model
        self._batch = batch
        self._concurrency = concurrency
        self._images = images
        self._tensors = tensors
        self._window = max(WINDOW_BYTES // (batch * model.sample_bytes), 2 * concurrency)
        self._encoded: dict[int, list[Any]] = {}
        self._senders = ThreadPoolExecutor(concurrency)
        self._reported = time.monotonic()

    def close(self) -> None:
        self._encoded.clear()
        self._senders.shutdown(wait=False)

    def warm_up(self, batches: int) -> int:
        """Send the warm-up, and return how many batches a pass should have."""
        timings = self._send([0] * max(batches, self._concurrency)) if batches else []
        fewest = BATCHES_FOR_EACH_SENDER * self._concurrency if self._concurrency > 1 else 1
        if self._images:
            return max(math.ceil(self._images / self._batch), fewest)
        fitting = SYNTHETIC_SECONDS * self._concurrency / timings[-1].seconds if timings else 0
        return max(min(math.ceil(fitting), MOST_SYNTHETIC), FEWEST_SYNTHETIC, fewest)

    def time_pass(self, batches: int) -> list[Timing]:
        """Return the timings as the batches ended. The last batch is filled from the first images."""
        starts = [number * self._batch % (self._images or 1) for number in range(batches)]
        window = batches if len(set(starts)) <= self._window else self._window
        timings: list[Timing] = []
        for first in range(0, batches, window):
            before = timings[-1].ended if timings else 0
            timings += [
                Timing(before + ended, seconds) for ended, seconds in self._send(starts[first : first + window])
            ]
        return timings

    def _send(self, starts: list[int]) -> list[Timing]:
        def send() -> None:
            for requests in due:
                sent = time.perf_counter()
                for request in requests:
                    self._server.infer(self._model, request)
                answered = time.perf_counter()
                timings.append(Timing(answered - began, answered - sent))

        self._encoded = {start: self._encoded[start] for start in starts if start in self._encoded}
        for start in starts:
            if start not in self._encoded:
                self._encoded[start] = self._server.requests(self._model, self._tensors(start))
        due = iter([self._encoded[start] for start in starts])
        timings: list[Timing] = []
        began = time.perf_counter()
        senders = [self._senders.submit(send) for _ in range(self._concurrency)]
        while True:
            is_over = not wait(senders, REPORT_SECONDS).not_done
            if timings and time.monotonic() - self._reported > REPORT_SECONDS:  # A silent job would count as stalled.
                self._reported = time.monotonic()
                print(f"Measuring {self._model.name}: the latest batch took {timings[-1].seconds * 1000:.1f} ms")
            if is_over:
                break
        for sender in senders:
            sender.result()
        return sorted(timings)
