"""Real text that every machine with Python already has."""

import fnmatch
import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

from moe_transformer import UserError, register
from moe_transformer.data import TextProblem, read_text

_LEFT_OUT = (
    *("test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"),
    # Generated tables.
    *("encodings", "pydoc_data", "entities.py", "stringprep.py"),
    # Written for one install.
    *("config-*", "ensurepip", "_sysconfigdata*", "sitecustomize.py", "usercustomize.py"),
)
_ONE_VALIDATION_FILE_IN = 32


@register.problem
class PythonStdlib(TextProblem):
    """The running interpreter's own library source, about 10 MB. A file is a document."""

    def splits(self) -> tuple[str, ...]:
        if self.path is not None:
            raise UserError(
                f"python_stdlib takes no --data. To use {self.path}, add --problem text_file."
            )
        return ("train", "validation")

    def files_read(self) -> list[Path]:
        root = Path(sysconfig.get_path("stdlib"))
        return [root / name for name in sorted(_source_files(root))]

    def documents(self, split: str) -> Iterator[Iterator[str]]:
        root = Path(sysconfig.get_path("stdlib"))
        for name in sorted(_source_files(root)):
            is_validation = zlib.crc32(name.encode()) % _ONE_VALIDATION_FILE_IN == 0
            if is_validation == (split == "validation"):
                yield read_text(root / name)


def _source_files(root: Path) -> Iterator[str]:
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = filter(_is_kept, subfolders)
        for file in filter(_is_kept, fnmatch.filter(files, "*.py")):
            yield Path(folder, file).relative_to(root).as_posix()


def _is_kept(name: str) -> bool:
    return not any(fnmatch.fnmatch(name, pattern) for pattern in _LEFT_OUT)
