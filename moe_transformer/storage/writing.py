"""Writes files that are whole or absent, and copies and removes them, local or remote."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from moe_transformer.storage.listings import files_in
from moe_transformer.storage.paths import is_remote


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """A write that is killed leaves the old file, and beside it one that ends in `.partial`."""
    if is_remote(path):  # An object appears only once its upload is whole.
        path.write_bytes(b"".join(chunks))
        return
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def copy_file(source: Path, target: Path, *, may_link: bool = False) -> None:
    """A file that never changes `may_link`, to share its space."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if may_link and not (is_remote(source) or is_remote(target)):
        with contextlib.suppress(OSError):  # Not across file systems, nor on every one.
            target.hardlink_to(source)
            return
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing)


def copy_folder(source: Path, target: Path) -> None:
    """Copies files that never change. A folder that does not exist gives nothing."""
    for file in files_in(source):
        copy_file(file, target.joinpath(*file.relative_to(source).parts), may_link=True)


def remove(path: Path) -> None:
    """Deletes a file, or a folder with all that it holds."""
    if not path.is_dir():
        path.unlink()
    elif is_remote(path):
        cast(Any, path).rmdir(recursive=True)
    else:
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps a lock's file until it is closed.
