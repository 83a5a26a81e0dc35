"""Classifying and generating the user's own images."""

import functools
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

from moe_transformer import Section, UserError, register
from moe_transformer.data import DataConfig, ExampleProblem, Image, Label, read_image

from ._classification import Classification
from ._idx import IdxSplit, is_idx
from ._image_folders import classes_by_split, classes_of, is_image
from ._split_files import announced, by_split, data_files, data_path, named_files, splits_named

_Shape = tuple[int, ...]


@register.section("images")
class ImagesConfig(Section):
    """How image files become examples."""

    size: tuple[Annotated[int, pydantic.Field(ge=1, le=4096)], ...] = ()
    """`32`, `HEIGHT,WIDTH` or `HEIGHT,WIDTH,CHANNELS`. Unset, all images must have one size."""
    conditional: bool | None = None
    """Whether an image is generated from its class. Unset, it is if there are classes."""

    @pydantic.field_validator("size")
    @classmethod
    def _is_a_shape(cls, size: _Shape) -> _Shape:
        if size[2:] not in ((), (1,), (3,)):
            raise ValueError("should be a side, HEIGHT,WIDTH, or those and then 1 or 3 channels")
        return size * 2 if len(size) == 1 else size


def _is_data(file: Path) -> bool:
    return is_idx(file) or is_image(file)


class _Images(ExampleProblem):
    sections = (ImagesConfig,)
    _registered_as: str

    def splits(self) -> tuple[str, ...]:
        return tuple(self._splits)

    def _images(self, split: str, needs_classes: bool) -> Iterator[tuple[np.ndarray, str]]:
        """Yields the images in one shape, each with its class."""
        for file, image, label in self._stored(split):
            if needs_classes and not label:
                raise UserError(
                    f"{file} has no class. Put each image in its class's folder, or an IDX file "
                    "of labels beside that of the images. Only generation with "
                    "--set images.conditional=false needs none."
                )
            yield read_image(image, self._shape), label

    def _stored(self, split: str) -> Iterator[tuple[Path, Path | np.ndarray, str]]:
        files = self._splits[split]
        if isinstance(files, IdxSplit):
            return iter(files)
        return ((file, file, label) for file, label in files.items())

    @functools.cached_property
    def _splits(self) -> dict[str, IdxSplit | dict[Path, str]]:
        wanted = "a folder of IDX files, or one with a folder of images for each class"
        path = data_path(self.path, self._registered_as, wanted)
        data = self.config[DataConfig]
        named = named_files(path, data, _is_data)
        if not path.is_dir():
            if not is_idx(path):
                raise UserError(f"--data {path} is one file, and needs to be {wanted}.")
            named = {"train": [path]}
        files = [*chain(*named.values())] or data_files(path, _is_data, "image or IDX files")
        if not (idx := [file for file in files if is_idx(file)]):
            classes = {split: classes_of(group) for split, group in named.items()}
            classes = classes or classes_by_split(path, files)
            announced(path, {split: list(group) for split, group in classes.items()})
            return {**classes}
        if other := next(filter(is_image, files), None):
            raise UserError(f"{path} has both IDX and image files: {idx[0]}, {other}. Part them.")
        splits = announced(path, named or by_split(splits_named(path, idx)))
        return {split: IdxSplit(group) for split, group in splits.items()}

    @functools.cached_property
    def _shape(self) -> _Shape:
        """What `images.size` leaves open is read off the images: colour if any has it."""
        size = self.config[ImagesConfig].size
        if len(size) == 3:
            return size
        sizes: dict[_Shape, Path] = {}
        channels = 1
        for file, image, _ in (one for split in self._splits for one in self._stored(split)):
            shape = read_image(image).shape
            channels = max(channels, shape[2])
            if size and channels == 3:
                break
            sizes.setdefault(size or shape[:2], file)
            if len(sizes) > 1:
                raise UserError(
                    " and ".join(f"{f} is {h} high by {w} wide" for (h, w), f in sizes.items())
                    + ". Choose one size for all, as by --set images.size=32."
                )
        return (*(size or next(iter(sizes), (1, 1))), channels)


@register.problem
class ImageClassification(_Images, Classification):
    """Images and their classes from --data: a folder for each class, or IDX files."""

    _registered_as = "image_classification"
    inputs = Image()

    def labelled(self, split: str) -> Iterator[tuple[np.ndarray, str]]:
        return self._images(split, needs_classes=True)


@register.problem
class ImageGeneration(_Images):
    """Images from --data, each given its class if it has one: folders of images, or IDX files."""

    _registered_as = "image_generation"
    targets = Image()

    @functools.cached_property
    def inputs(self) -> Label | None:  # type: ignore[override]
        conditional = self.config[ImagesConfig].conditional
        if conditional is None:
            conditional = any(
                files.has_labels if isinstance(files, IdxSplit) else len(set(files.values())) > 1
                for files in self._splits.values()
            )
        return Label() if conditional else None

    def examples(self, split: str) -> Iterator[tuple[str | None, np.ndarray]]:
        for image, label in self._images(split, needs_classes=bool(self.inputs)):
            yield label if self.inputs else None, image
