"""Makes a folder that is whole or absent, and that a stopped attempt never blocks.

An attempt works in a staging folder whose name follows from the target's, and holds a lock there.
So the next attempt can tell one that is going on from one that was killed, and clears the latter.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from moe_transformer.core.errors import UserError
from moe_transformer.distributed.signals import exiting_on_sigterm
from moe_transformer.runs.record import RECORD_FILE, RUN_CONTENTS
from moe_transformer.storage.locks import LOCK_FILE, locked
from moe_transformer.storage.paths import is_remote
from moe_transformer.storage.writing import remove, write_atomically

_CLAIMS = "claims.json"
"""In a staging folder: the names in the target that are this attempt's."""


def require_vacant(folder: Path) -> None:
    """Refuses a folder that holds anything but what a stopped attempt left, which it clears."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or empty folder.")
    for staging in _staging_folders(folder):
        if staging.exists():
            with _locked(staging, folder):
                _discard(staging, folder)
    _require_empty(folder)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a place to write, whose content becomes `folder` if the block ends well.

    A bucket cannot rename, so there the block writes a run in place, and its config.json last.
    """
    require_vacant(folder)
    # An empty folder that exists may be a mount or the working directory, so it is filled instead.
    fills = folder.exists() or is_remote(folder)
    staging = _staging_folders(folder)[0 if fills else 1]
    staging.mkdir(parents=True, exist_ok=True)
    with _locked(staging, folder), exiting_on_sigterm():
        try:
            if is_remote(folder):
                _claim(staging, RUN_CONTENTS)
                yield folder
                return
            (content := staging / "content").mkdir()
            yield content
            _require_empty(folder, staging)
            if not fills:
                content.rename(folder)
                return
            names = sorted((path.name for path in content.iterdir()), key=RECORD_FILE.__eq__)
            _claim(staging, names)
            for name in names:
                (content / name).rename(folder / name)
            (staging / _CLAIMS).unlink()  # It is whole, even if it has no config.json.
        finally:
            _discard(staging, folder)


def _staging_folders(folder: Path) -> list[Path]:
    """The one inside it, and the one beside it."""
    inside = folder / ".new.partial"
    if is_remote(folder):
        return [inside]
    return [inside, folder.absolute().parent / f".{folder.absolute().name}.new.partial"]


def _locked(staging: Path, folder: Path) -> contextlib.AbstractContextManager[None]:
    return locked(
        staging / LOCK_FILE, f"another process is writing {folder}. Wait, or name another folder."
    )


def _require_empty(folder: Path, staging: Path | None = None) -> None:
    if found := sorted(path.name for path in folder.glob("*") if path != staging):
        raise UserError(f"{folder} is not empty: it has {found[0]}. Name a new or empty folder.")


def _claim(staging: Path, names: Iterable[str]) -> None:
    write_atomically(staging / _CLAIMS, [json.dumps(list(names)).encode()])


def _discard(staging: Path, folder: Path) -> None:
    """Removes the staging folder and, unless the target became whole, what was put in that."""
    claims = staging / _CLAIMS
    if claims.exists() and not (folder / RECORD_FILE).exists():
        names = json.loads(claims.read_bytes())
        for path in [path for path in folder.iterdir() if path.name in names]:
            remove(path)
    remove(staging)
