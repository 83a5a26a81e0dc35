"""A run directory is a local folder, or a gs:// path through the path library that Orbax uses."""

import contextlib
import fnmatch
import glob
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import fsspec.config
from etils import epath

from moe_transformer.data.cache import in_bucket
from moe_transformer.errors import UserError

_Path: Any = type(epath.Path())
_original = _Path.glob


def _glob(folder: Any, pattern: str) -> Iterator[Any]:
    """etils takes a `[` or `*` in the folder's own path as part of the pattern.

    Orbax then finds none of what it has just written, and commits a checkpoint with no manifest.
    """
    if not glob.has_magic(os.fspath(folder)):
        return _original(folder, pattern)
    *above, name = pattern.split("/")
    folder = folder.joinpath(*above)
    paths = folder.iterdir() if folder.is_dir() else ()
    return (path for path in paths if fnmatch.fnmatchcase(path.name, name))


_Path.glob = _glob


def run_path(run_dir: str | os.PathLike[str]) -> Path:
    """A bucket's path reads and lists like a `Path`. It cannot append, rename, lock or resolve."""
    scheme, is_url, rest = os.fspath(run_dir).partition("://")
    if scheme.startswith("gs:/"):
        raise UserError(
            f"{run_dir} has lost a slash. Pass gs://BUCKET/FOLDER as a str, not a Path."
        )
    if not is_url:
        return Path(run_dir)
    if scheme != "gs" or not rest.partition("/")[0]:
        raise UserError(f"--run-dir {run_dir}: use a local folder, or gs://BUCKET/FOLDER.")
    # gcsfs would remember each listing for ever, and so miss what other processes write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return cast(Path, epath.Path(run_dir))


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def copy_file(source: Path, target: Path, *, may_link: bool = False) -> None:
    """Either side may be in a bucket. A file that never changes `may_link`, to share its space."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if may_link and not (in_bucket(source) or in_bucket(target)):
        with contextlib.suppress(OSError):  # Not across file systems, nor on every one.
            target.hardlink_to(source)
            return
    with source.open("rb") as reading, target.open("wb") as writing:
        shutil.copyfileobj(reading, writing)
