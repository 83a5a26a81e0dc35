"""One type of path for local files and URLs: a `Path`, or fsspec's `UPath`, which acts as one.

A URL reads, writes and lists. It cannot append, rename or lock.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any, cast

from moe_transformer.core.errors import UserError, without_secrets

_SCHEMES = {"gs": "gcsfs", "s3": "s3fs", "hf": "huggingface_hub"}


def locate(data: Any, beside: Path | None = None) -> Path:
    """Returns the path of `--data`. A relative one is taken from the folder `beside`."""
    scheme, is_url, rest = (text := str(data)).partition("://")
    if re.match(rf"({'|'.join(_SCHEMES)}):/[^/]", text):
        raise UserError(f"{text} has lost a slash. Pass a URL as a str, not a Path.")
    if not is_url:
        return beside / os.path.expanduser(text) if beside else Path(data)  # noqa: PTH111 (it never raises)
    if scheme in _SCHEMES and without_secrets(text) != text:
        raise UserError(
            f"--data {text}: a URL cannot hold a user, a password or a query. Give credentials as "
            f"{_SCHEMES[scheme]} takes them, in the environment."
        )
    if scheme not in _SCHEMES or not rest.partition("/")[0]:
        raise UserError(f"--data {text}: use a local path, gs://, s3:// or hf://datasets/.")
    from upath import UPath

    try:
        __import__(_SCHEMES[scheme])
    except ImportError:
        raise UserError(f'reading {text} needs pip install ".[{scheme}]".') from None
    return cast(Path, UPath(text))


def run_path(run_dir: Any) -> Path:
    """Returns the path of a run directory, which is local or in a gs:// bucket."""
    text = os.fspath(run_dir) if isinstance(run_dir, os.PathLike) else str(run_dir)
    scheme, is_url, rest = text.partition("://")
    if scheme.startswith("gs:/"):
        raise UserError(f"{text} has lost a slash. Pass gs://BUCKET/FOLDER as a str, not a Path.")
    if not is_url:
        return Path(text)
    if scheme != "gs" or not rest.partition("/")[0]:
        raise UserError(f"--run-dir {text}: use a local folder, or gs://BUCKET/FOLDER.")
    import fsspec.config

    # gcsfs would keep each listing for ever, and so miss what other processes write. Orbax makes
    # a client of its own, which only this setting reaches.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return locate(text)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def path_exists(path: Path) -> bool:
    """As `Path.exists`. It is the first request to a server, so a refusal is explained here."""
    if not is_remote(path):
        return path.exists()
    try:
        cast(Any, path).fs.invalidate_cache()  # A client remembers its listings for ever.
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
    cause = without_secrets(str(error))[:300]
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {cause}"


def split_pattern(path: Path) -> tuple[Path, str]:
    """The folder before the first wildcard, and the pattern in it. A path that exists has none."""
    names: list[str] = []
    while glob.has_magic(str(path)) and path.name and not path_exists(path):
        path, names = path.parent, [path.name, *names]
    return path, "/".join(names)
