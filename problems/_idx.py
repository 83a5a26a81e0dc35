"""Reads the IDX files of MNIST and its relatives."""

import contextlib
import gzip
import itertools
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer import UserError

_MAX_IMAGE_BYTES = 2**26
_Read = Callable[[int], bytes]


def is_idx(file: Path) -> bool:
    return bool(re.search(r"(ubyte|[-._]idx\d?)(\.gz)?$", file.name.lower()))


class IdxSplit:
    """One split's images and, if it has them, labels. Either may come in numbered parts."""

    def __init__(self, files: list[Path]) -> None:
        shapes = {}
        for file in sorted(files, key=lambda file: [*map(int, re.findall(r"\d+", str(file)))]):
            with _opened(file) as read:
                shapes[file] = _shape(read, file)
        self._labels = [file for file, shape in shapes.items() if len(shape) == 1]
        self._images = [file for file, shape in shapes.items() if len(shape) > 1]
        if not self._images:
            raise UserError(f"{files[0]} holds labels. Give --data a folder with the images too.")
        for parts in self._images, self._labels:
            if len({re.sub(r"\d+", "", str(file)).removesuffix(".gz") for file in parts}) > 1:
                raise UserError(
                    f"{_listed(parts)} are not parts of one file, whose names would differ only "
                    "by a number. Keep one set in a folder."
                )
        images, labels = (sum(shapes[f][0] for f in fs) for fs in (self._images, self._labels))
        if self._labels and images != labels:
            raise UserError(
                f"there are {images:,} images in {_listed(self._images)} and {labels:,} labels in "
                f"{_listed(self._labels)}. Is a part missing?"
            )

    @property
    def has_labels(self) -> bool:
        return bool(self._labels)

    def __iter__(self) -> Iterator[tuple[Path, np.ndarray, str]]:
        """Each image's file, its pixels and its class, or else ""."""
        labels = (str(label) for _, label in _records(self._labels))
        for (file, image), label in itertools.zip_longest(_records(self._images), labels):
            yield file, np.atleast_3d(image), label or ""


def _records(files: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    for file in files:
        with _opened(file) as read:
            count, *shape = _shape(read, file)
            for _ in range(count):
                yield file, np.frombuffer(_exactly(read, math.prod(shape)), np.uint8).reshape(shape)
            if read(1):
                raise UserError(f"{file} goes on after the {count:,} records of its header.")


def _shape(read: _Read, file: Path) -> tuple[int, ...]:
    magic = _exactly(read, 4)
    if magic[:3] != b"\0\0\x08" or magic[3] not in (1, 3, 4):
        raise UserError(
            f"{file} is not IDX images or labels of unsigned bytes: it starts with {magic.hex()}. "
            "If it is compressed, its name needs .gz."
        )
    shape = struct.unpack(f">{magic[3]}I", _exactly(read, 4 * magic[3]))
    if not 0 < math.prod(shape[1:]) <= _MAX_IMAGE_BYTES or shape[3:] not in ((), (1,), (3,)):
        raise UserError(
            f"{file} has images of shape {shape[1:]}. They need a height, a width, then 1 or 3 "
            f"channels, and at most {_MAX_IMAGE_BYTES:,} bytes."
        )
    return shape


def _exactly(read: _Read, size: int) -> bytes:
    if len(data := read(size)) < size:
        raise EOFError
    return data


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[_Read]:
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rb") as stream:
            yield stream.read
    except EOFError:
        raise UserError(f"{file} is truncated. Copy or download it again.") from None
    except (OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{file} cannot be read: {reason}.") from None


def _listed(files: list[Path]) -> str:
    return " and ".join(map(str, files))
