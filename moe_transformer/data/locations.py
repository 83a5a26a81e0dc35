"""Where `--data` is: a local path, a URL that fsspec can read, or a pattern in either."""

import collections
import glob
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from moe_transformer.errors import UserError, without_secrets

_SCHEMES = {"gs": "gcsfs", "s3": "s3fs", "hf": "huggingface_hub"}
_VERSIONS = "ETag", "etag", "generation", "blob_id", "size"  # What the three report of a file.


def locate(data: Any, beside: Path | None = None) -> Path:
    """A URL lists and reads like a `Path`. A relative path is taken from the folder `beside`."""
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


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def absolute_text(path: Path) -> str:
    return str(path if is_remote(path) else path.resolve())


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


def list_folder(folder: Path) -> dict[Path, bool]:
    """Returns each entry, with whether it is a folder. A server is asked for one listing."""
    if not is_remote(folder):
        return {path: path.is_dir() for path in folder.iterdir()}
    url: Any = folder
    listing = url.fs.ls(url.path, detail=True)
    folders = {facts["name"].rstrip("/") for facts in listing if facts["type"] == "directory"}
    return {path: path.path in folders for path in url.iterdir()}


def file_sizes(files: Sequence[Path]) -> list[int]:
    """Returns each file's bytes, which for a broken link are 0."""
    sizes = {file: facts["size"] for file, facts in _remote_facts(files).items()}
    for file in files:
        if not is_remote(file):
            sizes[file] = file.stat().st_size if file.exists() else 0
    return [sizes[file] for file in files]


def stamps(files: Sequence[Path]) -> list[Any]:
    """What changes whenever a file's content does. Unlike its mtime, no program sets its ctime."""

    def stamp(file: Any) -> list[Any]:
        if is_remote(file):
            return [str(file), *map(remote[file].get, _VERSIONS)]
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
        for client in {cast(Any, file).fs for file in files if is_remote(file)}:
            client.invalidate_cache()
        remote = _remote_facts(files)
        return [*map(stamp, files)]
    except OSError as error:
        raise UserError(
            f"{error.filename or files[0]} cannot be read: {describe(error)}."
        ) from None


def _remote_facts(files: Sequence[Path]) -> dict[Path, dict[str, Any]]:
    """Returns what the servers say of the remote ones among these files.

    A client searches a whole listing for each file that it is asked about, so this lists each
    folder once. A file that is alone is asked about, as its folder may hold millions of others.
    """
    by_folder: dict[Any, list[Any]] = collections.defaultdict(list)
    for file in filter(is_remote, files):
        by_folder[file.parent].append(file)
    facts: dict[Path, dict[str, Any]] = {}
    for folder, siblings in by_folder.items():
        listing = folder.fs.ls(folder.path, detail=True) if len(siblings) > 1 else []
        listed = {entry["name"]: entry for entry in listing}
        facts |= {file: listed.get(file.path) or file.fs.info(file.path) for file in siblings}
    return facts
