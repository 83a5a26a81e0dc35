"""The source files of the loaded plug-ins, as they were when they were imported."""

import contextlib
import contextvars
import dataclasses
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

USER_PACKAGE = "_moe_user_"
"""Starts the name of the package that a `--user-dir` is imported as."""
ACCEPTS_CHANGES = contextvars.ContextVar("accepts_changes", default=False)
_contents: dict[Path, bytes] = {}


@contextlib.contextmanager
def accept_changed_code() -> Iterator[None]:
    """Within it, a run takes plug-ins that compute something else, and notes so in its history."""
    token = ACCEPTS_CHANGES.set(True)
    try:
        yield
    finally:
        ACCEPTS_CHANGES.reset(token)


@dataclasses.dataclass(frozen=True)
class PlugInFile:
    path: Path
    name: str
    """Its folder's name, and its path in that."""
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def defines(self, entry: Any) -> bool:
        return self.path == _file(sys.modules.get(entry.__module__))


def keep_source(module: str) -> None:
    """Reads the files that came with a module now, so that no later edit passes for its code."""
    for _, path in _imported_with(module.partition(".")[0]):
        _contents[path] = path.read_bytes()


def files_of(entries: Iterable[Any]) -> list[PlugInFile]:
    """For each entry, the imported files of its `--user-dir` or package, or else its script."""
    found: dict[Path, PlugInFile] = {}
    names: dict[Path, str] = {}
    for package in sorted({entry.__module__.partition(".")[0] for entry in entries}):
        for folder, path in _imported_with(package):
            if path not in _contents:  # A function has imported it since.
                _contents[path] = path.read_bytes()
            if folder not in names:
                is_taken = folder.name in names.values() or not folder.name
                names[folder] = f"{folder.name}_{len(names)}" if is_taken else folder.name
            name = f"{names[folder]}/{path.relative_to(folder).as_posix()}"
            found[path] = PlugInFile(path, name, _contents[path])
    return sorted(found.values(), key=lambda file: file.name)


def _imported_with(package: str) -> list[tuple[Path, Path]]:
    """Each file, after the folder that it is counted from. A notebook's cells have none."""
    top = sys.modules.get(package)
    if not hasattr(top, "__path__"):
        script = _file(top)
        return [(script.parent, script)] if script else []
    folder, files = Path(next(iter(top.__path__))), []  # type: ignore[union-attr]
    for name, module in list(sys.modules.items()):
        first = name.partition(".")[0]
        # A helper in a --user-dir may also have been imported by its own name, through sys.path.
        may_be_helper = package.startswith(USER_PACKAGE) and not first.startswith("moe_transformer")
        if first == package:
            homes = {folder}
        else:
            homes = {folder / first, folder / f"{first}.py"} if may_be_helper else set()
        if homes and (path := _file(module)) and any(map(path.is_relative_to, homes)):
            files.append((folder, path))
    return files


def _file(module: Any) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")
    is_source = isinstance(name, str) and name.endswith(".py") and Path(name).is_file()
    return Path(str(name)) if is_source else None
