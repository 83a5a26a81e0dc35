"""Reads the IDX files of MNIST and its relatives."""

import itertools
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from moe_transformer import UserError
from moe_transformer.data.readers import open_binary, uncompressed_name

_MAX_IMAGE_BYTES = 2**26


def is_idx(file: Path) -> bool:
    return bool(re.search(r"(ubyte|[-._]idx\d?)$", uncompressed_name(file.name).lower()))


class IdxSplit:
    """One split's images and, if it has them, labels. Either may come in numbered parts."""

    def __init__(self, files: list[Path]) -> None:
        shapes = {}
        for file in sorted(files, key=lambda file: [*map(int, re.findall(r"\d+", str(file)))]):
            with open_binary(file) as stream:
                shapes[file] = _shape(stream, file)
        self._labels = [file for file, shape in shapes.items() if len(shape) == 1]
        self._images = [file for file, shape in shapes.items() if len(shape) > 1]
        if not self._images:
            raise UserError(f"{files[0]} holds labels. Give --data a folder with the images too.")
        for parts in self._images, self._labels:
            if len({re.sub(r"\d+", "", uncompressed_name(str(file))) for file in parts}) > 1:
                raise UserError(
                    f"{_listed(parts)} are not parts of one file, whose names would differ only "
                    "by a number. Keep one set in a folder."
                )
        images = sum(shapes[file][0] for file in self._images)
        labels = sum(shapes[file][0] for file in self._labels)
        if self._labels and images != labels:
            raise UserError(
                f"there are {images:,} images in {_listed(self._images)} and {labels:,} labels in "
                f"{_listed(self._labels)}. Is a part missing?"
            )

    @property
    def has_labels(self) -> bool:
        return bool(self._labels)

    def __iter__(self) -> Iterator[tuple[Path, np.ndarray, str]]:
        """Yields each image's file, its pixels and its class, or else ""."""
        labels = (str(label) for _, label in _records(self._labels))
        for (file, image), label in itertools.zip_longest(_records(self._images), labels):
            yield file, np.atleast_3d(image), label or ""


def _records(files: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    for file in files:
        with open_binary(file) as stream:
            count, *shape = _shape(stream, file)
            for _ in range(count):
                data = _exactly(stream, file, math.prod(shape))
                yield file, np.frombuffer(data, np.uint8).reshape(shape)
            if stream.read(1):
                raise UserError(f"{file} goes on after the {count:,} records of its header.")


def _shape(stream: BinaryIO, file: Path) -> tuple[int, ...]:
    magic = _exactly(stream, file, 4)
    if magic[:3] != b"\0\0\x08" or magic[3] not in (1, 3, 4):
        raise UserError(
            f"{file} is not IDX images or labels of unsigned bytes: it starts with {magic.hex()}. "
            "If it is compressed, its name needs .gz."
        )
    shape = struct.unpack(f">{magic[3]}I", _exactly(stream, file, 4 * magic[3]))
    if not 0 < math.prod(shape[1:]) <= _MAX_IMAGE_BYTES or shape[3:] not in ((), (1,), (3,)):
        raise UserError(
            f"{file} has images of shape {shape[1:]}. They need a height, a width, then 1 or 3 "
            f"channels, and at most {_MAX_IMAGE_BYTES:,} bytes."
        )
    return shape


def _exactly(stream: BinaryIO, file: Path, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise UserError(f"{file} is truncated. Copy or download it again.")
    return data


def _listed(files: list[Path]) -> str:
    return " and ".join(map(str, files))
