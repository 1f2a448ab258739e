"""A worker from start to end, with its checkpoints. Its step and total lines are those of tf_cnn_benchmarks."""

import hashlib
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf

from .classifier import Classifier
from .cluster import await_copies, await_parameter_servers, create_gpu_devices, start_server
from .errors import BadCheckpoint, CannotSave
from .inputs import DataFiles, find_data
from .models import RENAMED, spelling
from .training import Snapshot, Training


class Checkpoints:
    """Worker 0's one checkpoint, which is replaced as training goes on. `layout` describes the model's variables."""

    def __init__(self, flags: Namespace, layout: str) -> None:
        self._flags = flags
        self._path = Path(flags.train_dir).expanduser() / "checkpoint.npz"
        self._earlier_network = RENAMED.get(spelling(flags.model))
        if self._earlier_network:  # Equal shapes must not let one network's checkpoint pass for the other's.
            layout += spelling(flags.model)
        digest = hashlib.sha256(layout.encode()).hexdigest()[:8]
        self._kind = f"{flags.optimizer} in {flags.precision} on a model with layout {digest}"
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.start_clock(0)

    def read(self) -> Snapshot | None:
        advice = "Remove it, or choose another --train_dir."
        try:
            with np.load(self._path) as file:
                kind = str(file["kind"])
                found = Snapshot(int(file["step"]), file["vectors"], float(file["updates"]), file["device_state"])
        except FileNotFoundError:
            return None
        except (OSError, EOFError, ValueError, KeyError, BadZipFile) as error:
            raise BadCheckpoint(f"{self._path} cannot be read. {advice} ({error})") from error
        if kind != self._kind:
            if self._earlier_network:
                advice = (
                    f"If launcher 0.1.0 saved it, resume it with --model={self._earlier_network}: that is the network "
                    f"which {self._flags.model} meant then. Otherwise start afresh in another folder."
                )
            raise BadCheckpoint(f"{self._path} is of {kind}, not of {self._kind}. {advice}")
        if found.step >= self._flags.num_batches:
            raise BadCheckpoint(f"{self._path} is at step {found.step}, so --num_batches leaves none to time. {advice}")
        return found

    def start_clock(self, step: int) -> None:
        self._saved_step, self._saved_at = step, time.monotonic()

    def is_due(self, step: int) -> bool:
        steps, seconds = self._flags.save_model_steps, self._flags.save_model_secs
        if not self._saved_step < step < self._flags.num_batches:  # After the last, a retry would have nothing to time.
            return False
        if steps and step // steps > self._saved_step // steps:
            return True
        return 0 < seconds <= time.monotonic() - self._saved_at and (not self._writing or self._writing.done())

    def save(self, step: int, freeze: Callable[[int], Callable[[], Snapshot]]) -> None:
        self.wait()
        self.start_clock(step)
        self._writing = self._writer.submit(self._write, freeze(step))

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, fetch: Callable[[], Snapshot]) -> None:
        snapshot = fetch()
        try:
            with replacing(self._path) as partial:
                np.savez(partial, kind=self._kind, **snapshot._asdict())
        except OSError as error:  # The measurement is still good.
            print(f"Warning: step {snapshot.step} was not saved to {self._path}: {error}\n", end="")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then replaces `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def work(flags: Namespace) -> None:
    if flags.device == "gpu" and create_gpu_devices(flags) < flags.num_gpus:
        sys.exit(f"RuntimeError: TensorFlow sees fewer than {flags.num_gpus} GPUs")
    server = start_server(flags)
    files = find_data(flags.data_dir) if flags.data_dir else None
    classifier = Classifier(flags, files.classes if files else None)
    _print_banner(flags, classifier, files)
    is_chief = flags.task_index == 0
    training = Training(flags, classifier, files)
    await_parameter_servers(flags)
    with closing(training.open_session(server)):
        checkpoints = Checkpoints(flags, training.tower.layout) if is_chief and flags.train_dir else None
        first_step = _warm_up(flags, training, checkpoints)
        _time_steps(flags, training, checkpoints, first_step)
        if checkpoints:
            checkpoints.wait()
        if is_chief and (flags.weights_file or flags.keras_weights_file):
            _save_weights(flags, training)
        # Nobody leaves while another may need it for the last step. The first to leave may break this barrier.
        with suppress(tf.errors.OpError):
            training.barrier()


def _warm_up(flags: Namespace, training: Training, checkpoints: Checkpoints | None) -> int:
    """Run the warm-up, and return how many of the timed steps earlier attempts have done."""
    saved = checkpoints.read() if checkpoints else None
    start = saved or training.initial_snapshot()
    first_step = training.restore(start)
    if first_step:
        print(f"Resuming from step {first_step}")
    if checkpoints:
        training.freeze(first_step)()  # TensorFlow takes its time over whatever it runs first.
    training.start_inputs(first_step)
    print("Running warm up")
    for _ in range(flags.num_warmup_batches):
        training.step()
    if first_step:  # The checkpoint has the first attempt's warm-up in it, so this one must leave no trace.
        training.restore(start)
    training.barrier()
    print("Done warm up")
    return first_step


def _time_steps(flags: Namespace, training: Training, checkpoints: Checkpoints | None, first_step: int) -> None:
    print("Step\tImg/sec\ttotal_loss")
    workers, images = flags.num_workers, flags.batch_size * flags.num_gpus
    wanted = workers * (flags.num_batches - first_step)
    durations = np.zeros(wanted)
    _describe_rate(images, np.ones(1))  # Its first call imports modules, which must not be timed.
    updates = training.updates()
    if checkpoints:
        checkpoints.start_clock(first_step)
    if flags.rendezvous:
        await_copies(flags)
    training.start_counting()
    began = time.perf_counter()
    step, is_last = 0, False
    while not is_last:
        step_began = time.perf_counter()
        loss, done = training.step()
        if checkpoints and checkpoints.is_due(first_step + done // workers):
            checkpoints.save(first_step + done // workers, training.freeze)
        durations[step] = time.perf_counter() - step_began
        step += 1
        # Asynchronous workers share the steps as they come, and each of the others has one under way.
        is_last = done + workers - 1 >= wanted
        if step == 1 or is_last or step % flags.display_every == 0:
            print(f"{step}\t{_describe_rate(images, durations[:step])}\t{loss:.3f}")
    if not flags.cross_replica_sync:
        training.barrier()
    total = wanted * images / (time.perf_counter() - began)
    if flags.precision != "fp32" and not flags.forward_only:
        steps = step if flags.cross_replica_sync else wanted
        print(f"Loss scaling skipped {steps - (training.updates() - updates)} of {steps} updates")
    print(f"{'-' * 64}\ntotal images/sec: {total:.2f}\n{'-' * 64}")


def _save_weights(flags: Namespace, training: Training) -> None:
    end = training.freeze(flags.num_batches)()
    try:
        if path := flags.weights_file:
            np.save(path, end.vectors[0])
        if path := flags.keras_weights_file:
            with replacing(Path(path)) as partial:
                training.tower.trained_model(end.vectors[0], end.device_state).save_weights(partial)
    except OSError as error:
        raise CannotSave(f"{path}: {error}") from error


def _print_banner(flags: Namespace, classifier: Classifier, files: DataFiles | None) -> None:
    task = f"/job:worker/task:{flags.task_index}" if flags.worker_hosts else ""
    dataset = "synthetic"
    if files:
        kind = "images" if files.labels else "TFRecord files"
        pixels = "0 to 255" if classifier.scales_pixels else "-1 to 1"
        distorted = ", distorted" if flags.distortions else ""
        dataset = f"{files.folder} ({len(files.paths)} {kind}{distorted}, pixels {pixels})"
    banner = {
        "TensorFlow:": tf.__version__,
        "Revision:": _revision(),
        "Model:": flags.model,
        "Shapes:": f"{' x '.join(map(str, classifier.input_shape))} in, {classifier.classes} classes out",
        "Dataset:": dataset,
        "Mode:": "forward only" if flags.forward_only else "training",
        "Precision:": f"{flags.precision}, XLA" if flags.xla else flags.precision,
        "Batch size:": f"{flags.batch_size * flags.num_gpus * flags.num_workers} global",
        "": f"{flags.batch_size} per device",
        "Num batches:": flags.num_batches,
        "Devices:": [f"{task}/{flags.device}:{index}" for index in range(flags.num_gpus)],
        "Optimizer:": flags.optimizer,
        "Variables:": flags.variable_update,
        "Sync:": flags.cross_replica_sync,
    }
    for label, value in banner.items():
        print(f"{label:<13}{value}")
    print("=" * 10)


def _revision() -> str:
    """Return the digest of this program that a job's result also has, so that a log by itself tells what ran."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _describe_rate(images: int, durations: Any) -> str:
    rates = images / durations
    standard_error = rates.std() / len(rates) ** 0.5
    jitter = 1.4826 * np.median(np.abs(rates - np.median(rates)))
    return f"images/sec: {images / durations.mean():.1f} +/- {standard_error:.1f} (jitter = {jitter:.1f})"
