"""Reads the records of a prepared TFDS data set as examples, one at a time and by index."""

import contextlib
import functools
import hashlib
import logging
import operator
import resource
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from moe_transformer import UserError, suggest
from moe_transformer.data import Image, Label, Source, Text

from ._tfds_builders import explain

_log = logging.getLogger(__name__)

_LARGE = 100_000
_VALIDATION_EXAMPLES = 10_000
_FINGERPRINT_EXAMPLES = 16

Modality = Text | Label | Image


def modality_of(info: Any, key: str) -> Modality:
    """Of the feature `key`, in which `/` steps into a nested one."""
    import tensorflow_datasets as tfds

    features = dict(_leaves(info.features))
    if key not in features:
        raise UserError(f"{info.full_name} has no feature {key}. {suggest(key, features)}")
    feature = features[key]
    if isinstance(feature, tfds.features.ClassLabel) and feature.num_classes:
        return Label(tuple(feature.names))
    if isinstance(feature, tfds.features.Image):
        if feature.np_dtype == np.uint8 and len(feature.shape) == 3 and None not in feature.shape:
            return Image(tuple(feature.shape))
    elif feature.shape == () and feature.np_dtype in (np.str_, np.object_):
        return Text()
    raise UserError(
        f"the feature {key} of {info.full_name} is {' '.join(str(feature).split())}. Choose a "
        "text, a class label, or a uint8 image of one size."
    )


def _leaves(features: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    import tensorflow_datasets as tfds

    for key, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from _leaves(feature, f"{prefix}{key}/")
        else:
            yield prefix + key, feature


def choose_splits(info: Any, chosen: Mapping[str, str]) -> dict[str, str]:
    """The TFDS split or slice behind each of ours. An evaluation of a large set stays short."""
    splits = {name: name for name in ("train", "validation", "test") if name in info.splits}
    splits |= chosen
    if not splits:
        raise UserError(
            f"{info.full_name} has the splits {', '.join(info.splits)}. Name the one to train on "
            "with --set tfds.splits.train=NAME."
        )
    whole = "validation" if "validation" in splits else "train"
    is_default = whole in splits and whole not in chosen
    # TFDS shuffles as it prepares, so the first examples are a fair sample.
    if is_default and not info.disable_shuffling and info.splits[whole].num_examples > _LARGE:
        splits["validation"] = f"{whole}[:{_VALIDATION_EXAMPLES}]"
        if whole == "train":
            splits["train"] = f"train[{_VALIDATION_EXAMPLES}:]"
        _log.info("The validation split of %s is %s.", info.full_name, splits["validation"])
    return splits


class Records(Source):
    """`fields` has the key and the modality of the input, if there is one, and of the target."""

    def __init__(self, builder: Any, split: str, fields: tuple[tuple[Any, Any], ...]) -> None:
        self._name, self._fields = f"{builder.info.full_name} {split}", fields
        self._folder = builder.data_dir
        try:
            _allow_open_files(len(builder.info.splits[split].file_instructions))
            self._records = builder.as_data_source(split, file_format="array_record")
        except Exception as error:
            raise UserError(
                f"{self._name} cannot be opened: {explain(error)}\n"
                f"Its splits are: {', '.join(builder.info.splits)}."
            ) from error

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        inputs, targets = (
            _converted(value, modality, f"the {key} of {self._where(index)}")
            for value, (key, modality) in zip(self._stored(index), self._fields, strict=True)
        )
        return inputs, targets

    def fingerprint(self) -> str:
        """TFDS promises that a version fixes the content, so a few examples stand for all."""
        digest = hashlib.sha256()
        for index in range(0, len(self), len(self) // _FINGERPRINT_EXAMPLES + 1):
            # Not converted, so that a test split without labels stops no training.
            digest.update(repr([np.asarray(v).tolist() for v in self._stored(index)]).encode())
        return f"{self._name} {digest.hexdigest()[:16]} ({len(self):,} examples)"

    def _stored(self, index: int) -> list[Any]:
        try:
            record = self._records[index]
        except Exception as error:
            raise UserError(
                f"{self._where(index)} cannot be read: {explain(error)}\n"
                f"If {self._folder} is damaged, delete it and prepare it again."
            ) from error
        return [
            key and functools.reduce(operator.getitem, key.split("/"), record)
            for key, _ in self._fields
        ]

    def _where(self, index: int) -> str:
        return f"example {index + 1:,} of {self._name}"


def _converted(value: Any, modality: Modality | None, where: str) -> Any:
    if isinstance(modality, Label):
        if not 0 <= value < len(modality.names):
            raise UserError(
                f"{where} is {value}, which is no class. TFDS writes -1 where labels are not "
                "published: use another split."
            )
        return modality.names[value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise UserError(f"{where} is not UTF-8. Choose a feature that holds text.") from None


def _allow_open_files(shards: int) -> None:
    """Every shard stays open once it is read. C4 has 1,024, and the usual limit is that or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        wanted = soft + shards if hard == resource.RLIM_INFINITY else min(soft + shards, hard)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
