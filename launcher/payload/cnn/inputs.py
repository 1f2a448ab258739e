"""A batch for each device: synthetic, or read through tf.data from the files in --data_dir."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .classifier import Classifier
from .cluster import devices_of, host_of, load, unset_variable, v1
from .errors import BadData, BadFlag

RECORD_PATTERNS = ("train-*-of-*", "*.tfrecord", "*.tfrecords")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
IMAGENET_CLASSES = 1001
"""ImageNet's records count from 1, and keep 0 for the background."""
SHARE_MARK = ".launcher-share"
RECORD_FEATURES = {
    "image/encoded": tf.io.FixedLenFeature([], tf.string),
    "image/class/label": tf.io.FixedLenFeature([], tf.int64),
}
OPEN_RECORD_FILES = 4
SHUFFLED_RECORDS = 1024


class DataFiles(NamedTuple):
    folder: Path
    paths: list[str]
    labels: list[int] | None
    """One for each image. None if the paths are TFRecords."""
    classes: int
    is_share: bool
    """Whether the other workers have other files."""


def find_data(data_dir: str) -> DataFiles:
    folder = Path(data_dir)
    try:
        entries = _visible(folder)
        is_share = (folder / SHARE_MARK).exists()
        for pattern in RECORD_PATTERNS:
            if records := [path for path in entries if path.match(pattern)]:
                # To TensorFlow an empty file is a sound one without records.
                if empty := next((path for path in records if not path.stat().st_size), None):
                    raise BadData(f"{empty} is empty. Replace or remove it.")
                return DataFiles(folder, list(map(str, records)), None, IMAGENET_CLASSES, is_share)
        classes = [path for path in entries if path.is_dir()]
        paths, labels = [], []
        for label, subfolder in enumerate(classes):
            images = [str(path) for path in _visible(subfolder) if path.suffix.lower() in IMAGE_SUFFIXES]
            if not (images or is_share):
                raise BadData(f"{subfolder} holds no images ({', '.join(IMAGE_SUFFIXES)}), but each folder is a class.")
            paths += images
            labels += [label] * len(images)
    except OSError as error:
        raise BadData(f"{error.filename}: {error.strerror}. --data_dir must be a folder on every worker.") from error
    if not paths:
        whose = "This worker's share in " if is_share else ""
        raise BadData(f"{whose}{folder} holds no TFRecords ({', '.join(RECORD_PATTERNS)}) and no folders of images.")
    return DataFiles(folder, paths, labels, max(len(classes), 2), is_share)


def _visible(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=str)


class Inputs:
    """One fixed synthetic batch, which is the same however the cluster splits it."""

    def __init__(self, flags: Namespace, classifier: Classifier) -> None:
        self._flags = flags
        self._classifier = classifier
        self.batches: list[tuple[Any, Any]] = []
        fills = []
        for rank, device in devices_of(flags).items():
            batch = self._next_batch(rank, device)
            with tf.device(device):
                # Variables, so that the graph optimiser cannot fold any of the timed work into constants.
                images, labels = (unset_variable("batch", part.dtype, part.shape) for part in batch)
                fills += [images.assign(batch[0], read_value=False), labels.assign(batch[1], read_value=False)]
                self.batches.append((images.read_value(), labels.read_value()))
        self._fill = tf.group(fills)

    def start(self, session: Any, first_step: int) -> None:
        session.run(self._fill)

    def advance(self, session: Any) -> None:
        """Put the next step's data into `batches`."""

    def _next_batch(self, rank: int, device: str) -> Any:
        def image(number: Any) -> Any:
            return tf.random.stateless_normal(self._classifier.input_shape, [self._flags.tf_random_seed, number])

        size = self._flags.batch_size
        with tf.device(device):
            numbers = tf.range(rank * size, (rank + 1) * size)
            images = tf.map_fn(image, numbers, fn_output_signature=tf.float32)
            return images, tf.cast(numbers % self._classifier.classes, tf.int64)


class FileInputs(Inputs):
    """Each device reads its own part of the data, over and over in changing order."""

    def __init__(self, flags: Namespace, classifier: Classifier, files: DataFiles) -> None:
        _check_fit(flags, classifier, files)
        self._files = files
        self._readers = flags.num_gpus * (1 if files.is_share else flags.num_workers)
        self._first_label = flags.first_label
        if self._first_label is None:
            self._first_label = int(files.labels is None and classifier.classes != IMAGENET_CLASSES)
        with tf.device(host_of(flags)):
            # Fed, because a million paths would weigh on every use of the graph.
            self._paths, self._labels = v1.placeholder(tf.string, [None]), v1.placeholder(tf.int64, [None])
            self._seed = v1.placeholder(tf.int64, [])
            self._opened_at = unset_variable("opened_at", tf.float64, [len(files.paths)])
        self._starts: list[Any] = []
        super().__init__(flags, classifier)

    def start(self, session: Any, first_step: int) -> None:
        load(session, [(self._opened_at, np.zeros(len(self._files.paths)))])
        seed = self._flags.tf_random_seed + first_step  # So that a resumed attempt does not repeat the first one.
        feeds = {self._paths: self._files.paths, self._labels: self._files.labels or [], self._seed: seed}
        session.run(self._starts, feeds)

    def advance(self, session: Any) -> None:
        # Apart from the step, where an error would bring down the peers before the bad file has been named.
        try:
            session.run(self._fill)
        except tf.errors.OutOfRangeError as error:
            raise BadData(f"{self._files.folder} has too few examples for {self._readers} devices.") from error
        except (tf.errors.ResourceExhaustedError, tf.errors.UnavailableError):
            raise
        except tf.errors.OpError:
            self._blame_a_file(session.run(self._opened_at))
            raise

    def _next_batch(self, rank: int, device: str) -> Any:
        host = host_of(self._flags)
        with tf.device(host):
            examples = self._examples(rank % self._readers).map(self._decode, tf.data.AUTOTUNE)
            batches = examples.batch(self._flags.batch_size, drop_remainder=True).prefetch(2)
        if device != host:
            batches = batches.apply(tf.data.experimental.copy_to_device(device, host))
        with tf.device(device):
            iterator = v1.data.make_initializable_iterator(batches if device == host else batches.prefetch(1))
            self._starts.append(iterator.initializer)
            return iterator.get_next()

    def _examples(self, reader: int) -> Any:
        """Return an endless data set of encoded images with their labels."""

        def opened(number: Any) -> Any:
            record_time = tf.raw_ops.ResourceScatterUpdate(
                resource=self._opened_at.handle, indices=[number], updates=[tf.timestamp()]
            )
            with tf.control_dependencies([record_time]):
                return tf.identity(self._paths[number])

        count = len(self._files.paths)
        numbers = tf.data.Dataset.range(count)
        own_numbers = numbers.shard(self._readers, reader).shuffle(count, self._seed)
        if self._files.labels:
            return own_numbers.repeat().map(
                lambda number: (tf.io.read_file(opened(number)), self._labels[number]), tf.data.AUTOTUNE
            )
        by_file = count >= self._readers
        records = (own_numbers if by_file else numbers).interleave(
            lambda number: tf.data.TFRecordDataset(opened(number)),
            OPEN_RECORD_FILES,
            num_parallel_calls=OPEN_RECORD_FILES,
        )
        own_records = records if by_file else records.shard(self._readers, reader)
        return own_records.shuffle(SHUFFLED_RECORDS, self._seed).repeat().map(_parse_record)

    def _decode(self, encoded: Any, label: Any) -> tuple[Any, Any]:
        first, classes = self._first_label, self._classifier.classes
        height, width, channels = self._classifier.input_shape
        fits = tf.debugging.Assert(
            (first <= label) & (label < first + classes),
            [f"The model has outputs for the labels {first} to {first + classes - 1} (see --first_label), not", label],
        )
        with tf.control_dependencies([fits]):
            image = tf.io.decode_image(encoded, channels=3, expand_animations=False)
        fit = _distort if self._flags.distortions else tf.image.resize
        image = fit(image, [height, width])
        if channels == 1:
            image = tf.image.rgb_to_grayscale(image)
        return image if self._classifier.scales_pixels else image / 127.5 - 1, label - first

    def _blame_a_file(self, opened_at: Any) -> None:
        """Find the bad file, which TensorFlow does not name, by rereading the opened ones, latest first."""
        for number in np.argsort(-opened_at)[: np.count_nonzero(opened_at)]:
            path = self._files.paths[number]
            try:
                with tf.device("/cpu:0"):
                    if self._files.labels:
                        self._decode(tf.io.read_file(path), tf.constant(self._files.labels[number], tf.int64))
                    else:
                        for _ in tf.data.TFRecordDataset(path).map(_parse_record).map(self._decode, tf.data.AUTOTUNE):
                            pass
            except tf.errors.OpError as error:
                raise BadData(f"{path}: {_reason(error)}") from error


def _check_fit(flags: Namespace, classifier: Classifier, files: DataFiles) -> None:
    if classifier.input_shape[2:] not in ([1], [3]):
        shape = tuple(classifier.input_shape)
        raise classifier.bad_model(f"its input has shape {shape}, but images need (height, width, 1 or 3).")
    if files.labels and files.classes > classifier.classes:
        raise BadData(
            f"{files.folder} has {files.classes} classes, but {flags.model} has {classifier.classes} outputs."
        )
    if files.labels and flags.first_label is not None:
        raise BadFlag(f"--first_label is for TFRecords, but {files.folder} holds folders of images")


def _parse_record(record: Any) -> tuple[Any, Any]:
    example = tf.io.parse_single_example(record, RECORD_FEATURES)
    return example["image/encoded"], example["image/class/label"]


def _distort(image: Any, size: list[int]) -> Any:
    corner, extent, _ = tf.image.sample_distorted_bounding_box(
        tf.shape(image), tf.zeros([1, 0, 4]), area_range=[0.1, 1], use_image_if_no_bounding_boxes=True
    )
    image = tf.image.resize(tf.ensure_shape(tf.slice(image, corner, extent), [None, None, 3]), size)
    image = tf.image.random_brightness(tf.image.random_flip_left_right(image), 32)
    return tf.clip_by_value(tf.image.random_saturation(tf.clip_by_value(image, 0, 255), 0.5, 1.5), 0, 255)


def _reason(error: Any) -> str:
    """Return the message without TensorFlow's account of where in the graph it happened."""
    text = re.sub(
        r"\{\{.*?\}\}|\[\[.*|\[Op:.*|Error in user-defined function passed to .*?iterator: \S+", "", error.message
    )
    return " ".join(text.split())
