"""What a folder holds, and the sizes and versions of files, in few requests to a server."""

import collections
import glob
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from moe_transformer.core.errors import UserError
from moe_transformer.storage.paths import absolute, describe, is_remote

_VERSIONS = "ETag", "etag", "generation", "blob_id", "size"  # What the servers report of a file.


def files_in(folder: Path) -> list[Path]:
    """Returns the files in a folder and in all its subfolders."""
    return [path for path in folder.rglob("*") if path.is_file()]


def list_folder(folder: Path) -> dict[Path, bool]:
    """Returns each entry, with whether it is a folder. A server is asked for one listing."""
    if not is_remote(folder):
        return {path: path.is_dir() for path in folder.iterdir()}
    url: Any = folder
    listing = url.fs.ls(url.path, detail=True)
    folders = {facts["name"].rstrip("/") for facts in listing if facts["type"] == "directory"}
    return {path: path.path in folders for path in url.iterdir()}


def matching_paths(folder: Path, pattern: str) -> dict[Path, bool]:
    """Returns what a name or a pattern matches in a folder, each with whether it is a folder.

    ** is any depth. Matches come by name, the shallower first. Hidden ones are left out.
    """
    if (folder / pattern).exists():
        return {folder / pattern: (folder / pattern).is_dir()}
    names = list(Path(pattern).parts)
    if names[-1] == "**":  # It would match each folder, and then all that is in it again.
        names[-1] = "*"
    if is_remote(folder):
        url: Any = folder
        root = url.path.rstrip("/")
        listing = url.fs.glob("/".join([glob.escape(root), *names]), detail=True)
        is_folder = {
            name.removeprefix(root).strip("/"): facts["type"] == "directory"
            for name, facts in listing.items()
        }
    else:
        _require_listable(folder, names)
        is_folder = {name: (folder / name).is_dir() for name in _local_matches(folder, names)}
    depth_after_stars = names[::-1].index("**") if "**" in names else len(names)

    def order(name: str) -> tuple[list[str], list[str]]:
        parts = name.split("/")
        return parts[:-depth_after_stars], parts[-depth_after_stars:]

    visible = [name for name in is_folder if "/." not in f"/{name}"]
    return {folder / name: is_folder[name] for name in sorted(visible, key=order)}


def _local_matches(folder: Path, names: list[str]) -> list[str]:
    # Under **, `Path.glob` follows no link to a folder.
    return glob.glob("/".join(names), root_dir=folder, recursive=True)  # noqa: PTH207


def _require_listable(folder: Path, names: list[str]) -> None:
    """`glob` would pass over a folder that it may not read, and so lose data without a word."""
    for depth in range(len(names)):
        for name in _local_matches(folder, [".", *names[:depth], ""]):
            if not os.access(folder / name, os.R_OK | os.X_OK):
                raise UserError(f"{folder / name} cannot be read: Permission denied.")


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
            str(absolute(file)),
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
