"""What is in --data_dir."""

from pathlib import Path
from typing import NamedTuple

from .errors import BadData

RECORD_PATTERNS = ("train-*-of-*", "*.tfrecord", "*.tfrecords")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif")
IMAGENET_CLASSES = 1001
"""ImageNet's records count from 1, and keep 0 for the background."""
SHARE_MARK = ".launcher-share"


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
