"""The user's images, decoded once and kept on the disk, so that memory does not grow with their number."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from .errors import Fatal
from .models import Picture

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
AT_ONCE = 256
MOST_NAMED = 5


class Images:
    def __init__(self, source: Path, scratch: Path) -> None:
        walk = os.walk(source, followlinks=True)
        found = sorted(Path(folder, name) for folder, _, names in walk for name in names)
        self._paths = [each for each in found if each.suffix.lower() in SUFFIXES and each.name[0] != "."]
        self._others = len(found) - len(self._paths)
        self._paths += [source] * source.is_file()
        if not self._paths:
            raise Fatal(f"There is no image in {source}: none of its {len(found)} files ends in {', '.join(SUFFIXES)}.")
        self._source, self._scratch = source, scratch
        self._picture: Picture | None = None
        self._store: IO[bytes] | None = None
        self.names: list[str] = []
        """Of those that could be decoded."""

    def prepare(self, picture: Picture) -> None:
        if picture == self._picture:
            return
        self._picture, self.names = picture, []
        broken: list[str] = []
        self._store = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            for start in range(0, len(self._paths), AT_ONCE):
                paths = self._paths[start : start + AT_ONCE]
                for path, pixels in zip(paths, threads.map(lambda each: _decode(each, picture), paths)):
                    (self.names if pixels else broken).append(path.name)
                    self._write(pixels)
                if start % (20 * AT_ONCE) == 19 * AT_ONCE:
                    print(f"Decoded {start + len(paths)} of {len(self._paths)} images")
        print(f"Prepared {len(self.names)} images at {picture.width} x {picture.height}")
        if self._others:
            print(f"Skipped {self._others} file{'s' * (self._others > 1)} without the ending of an image")
        if broken:
            count = f"{len(broken)} image{'s' * (len(broken) > 1)}"
            print(f"WARNING: skipped {count} that cannot be decoded: {', '.join(broken[:MOST_NAMED])}")
        if not self.names:
            raise Fatal(f"None of the images in {self._source} can be decoded.")

    def pixels(self, indexes: Iterable[int]) -> Any:
        assert self._picture and self._store
        size, descriptor = int(np.prod(self._picture)), self._store.fileno()
        data = b"".join(os.pread(descriptor, size, size * (index % len(self.names))) for index in indexes)
        return np.frombuffer(data, np.uint8).reshape(-1, *self._picture)

    def _write(self, pixels: bytes) -> None:
        assert self._store
        try:
            self._store.write(pixels)
            self._store.flush()
        except OSError as error:
            raise Fatal(f"Cannot keep the decoded images: {error.strerror}. Use fewer, or raise --disk_gb.") from error


def _decode(path: Path, picture: Picture) -> bytes:
    """Empty if that cannot be done."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB" if picture.channels == 3 else "L")
            return image.resize((picture.width, picture.height), Image.Resampling.BILINEAR).tobytes()
    except Exception:  # Each decoder has errors of its own.
        return b""
