"""Finds a TFDS data set and, if allowed, prepares it in a format that needs no TensorFlow."""

import contextlib
import importlib
import logging
import sys
from pathlib import Path
from typing import Any

from moe_transformer import UserError, suggest, without_secrets

_log = logging.getLogger(__name__)

# TFDS knows the builders in these packages only once they are imported.
_PACKAGES = (
    *("text", "translate", "image_classification", "image", "summarization"),
    *("question_answering", "text_simplification", "vision_language", "structured"),
)


def prepared_builder(name: str, folder: Path | None, may_download: bool) -> Any:
    builder = find_builder(name, folder)
    if not builder.data_path.exists():
        _prepare(builder, may_download)
        builder = find_builder(name, folder)
    if not builder.is_prepared():
        raise UserError(f"{builder.data_dir} is incomplete. Delete it, to prepare {name} again.")
    formats = {each.value for each in builder.info.available_file_formats()} or {"tfrecord"}
    if "array_record" not in formats:  # TFDS reads Parquet whole, and ignores a slice of it.
        raise UserError(
            f"{builder.data_dir} is in the {min(formats)} format, and only array_record can be "
            "streamed without TensorFlow. Give another folder as --data, to prepare it again "
            "there, or convert it: see docs/tfds.md."
        )
    return builder


def find_builder(name: str, folder: Path | None) -> Any:
    """From the builder's code, or else from prepared files. Nothing is downloaded."""
    if folder and (folder.is_file() or (folder / "dataset_info.json").exists()):
        raise UserError(
            f"--data {folder} is not a TFDS data folder. Give the one that holds a folder for each "
            "data set, as DATA does in DATA/mnist/3.0.1."
        )
    import tensorflow_datasets as tfds

    packages = iter(_PACKAGES)
    with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its notices.
        while True:
            try:
                return tfds.builder(name, data_dir=folder)
            except tfds.core.registered.DatasetNotFoundError:
                if not (package := next(packages, None)):
                    break
                with contextlib.suppress(ImportError):
                    importlib.import_module(f"tensorflow_datasets.{package}")
            except Exception as error:
                raise UserError(f"TFDS cannot open {name}: {explain(error)}") from error
    known = tfds.list_builders(with_community_datasets=False)
    known += [path.name for path in folder.glob("*/")] if folder else []
    hint = suggest(name.partition(":")[0].partition("/")[0], known)
    raise UserError(
        f"{name} is not in the TFDS catalogue, nor prepared in {folder or 'its default folder'}. "
        + (hint if hint.endswith("?") else "Check the name and --data.")
    )


def explain(error: Exception) -> str:
    """A builder or a reader can raise anything."""
    if isinstance(error, ImportError) and "No module named 'tensorflow'" in str(error):
        return "it needs TensorFlow. In the checkout, run: pip install -e '.[tensorflow]'"
    cause = " ".join(without_secrets(str(error)).split())
    return f"{type(error).__name__}: {cause[:600]}"


def _prepare(builder: Any, may_download: bool) -> None:
    name, folder = builder.info.full_name, builder.data_dir_root
    if not may_download:
        raise UserError(
            f"{name} is not prepared in {folder}. Give the TFDS folder that has it as --data, or "
            "allow its download, which may be very large, with --set tfds.download=true. "
            "docs/tfds.md has the sizes."
        )
    _log.info("Downloading and preparing %s in %s.", name, folder)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(file_format="array_record")
    except Exception as error:
        raise UserError(
            f"{name} could not be prepared in {folder}: {explain(error)}\nFinished downloads are "
            "kept for the next try. Or prepare it on another machine and copy the folder: see "
            "docs/tfds.md."
        ) from error
