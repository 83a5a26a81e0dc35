"""Where `--data` is: a local path, a URL that fsspec can read, or a pattern in either."""

import glob
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from moe_transformer.errors import UserError

_SCHEMES = {"gs": "gcsfs", "s3": "s3fs", "hf": "huggingface_hub"}
_VERSIONS = "ETag", "etag", "generation", "blob_id", "size"  # What the three report of a file.


def locate(data: Any, beside: Path | None = None) -> Path:
    """A URL lists and reads like a `Path`. A relative path is taken from the folder `beside`."""
    scheme, is_url, rest = (text := str(data)).partition("://")
    if re.match(rf"({'|'.join(_SCHEMES)}):/[^/]", text):
        raise UserError(f"{text} has lost a slash. Pass a URL as a str, not a Path.")
    if not is_url:
        return beside / os.path.expanduser(text) if beside else Path(data)  # noqa: PTH111 (it never raises)
    if scheme not in _SCHEMES or not rest.partition("/")[0]:
        raise UserError(f"--data {text}: use a local path, gs://, s3:// or hf://datasets/.")
    from upath import UPath

    try:
        __import__(_SCHEMES[scheme])
    except ImportError:
        raise UserError(f'reading {text} needs pip install ".[{scheme}]".') from None
    return cast(Path, UPath(text))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def absolute_text(path: Path) -> str:
    return str(path if is_remote(path) else path.resolve())


def path_exists(path: Path) -> bool:
    """As `Path.exists`. It is the first request to a server, so a refusal is explained here."""
    if not is_remote(path):
        return path.exists()
    try:
        path.stat()
    except FileNotFoundError:
        return False
    except Exception as error:  # Each client has its own kinds.
        raise UserError(f"{path} cannot be reached: {describe(error)}") from None
    return True


def is_there(path: Path) -> bool:
    """Whether data that was here may still be: as a path, a pattern, or the prefix of files."""
    return path_exists(split_pattern(path)[0]) or path_exists(path.with_name(f"{path.name}.idx"))


def describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {str(error)[:300]}"


def split_pattern(path: Path) -> tuple[Path, str]:
    """The folder before the first wildcard, and the pattern in it. A path that exists has none."""
    names: list[str] = []
    while glob.has_magic(str(path)) and path.name and not path_exists(path):
        path, names = path.parent, [path.name, *names]
    return path, "/".join(names)


def stamps(files: Sequence[Path]) -> list[Any]:
    """What changes whenever a file's content does. Unlike its mtime, no program sets its ctime."""

    def stamp(file: Any) -> list[Any]:
        if is_remote(file):
            file.fs.invalidate_cache(file.path)
            return [str(file), *map(file.fs.info(file.path).get, _VERSIONS)]
        found = file.stat()
        # A second edit within one tick of the file system's clock would leave the same stamp.
        tick = 0.02 if found.st_ctime_ns % 10**9 else 2.0
        time.sleep(min(max(found.st_ctime + tick - time.time(), 0), tick) * (found.st_ctime < soon))
        return [
            absolute_text(file),
            found.st_size,
            found.st_mtime_ns,
            found.st_ctime_ns,
            found.st_ino,
        ]

    soon = time.time() + 2  # A clock that is far ahead cannot be waited for.
    try:
        return [*map(stamp, files)]
    except OSError as error:
        raise UserError(
            f"{error.filename or files[0]} cannot be read: {describe(error)}."
        ) from None
