"""Which code made a result. Only what our own code made is kept between starts.

A plug-in's result may follow from any constant, helper, file or notebook cell, so no key could
cover it. It is computed at each start, and whatever we make of it is keyed by its content.
"""

import hashlib
import importlib.metadata
import importlib.util
import platform
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_PROBLEMS = "moe_transformer_problems"
_LIBRARIES = "jinja2", "numpy", "pyarrow", "sentencepiece", "tokenizers"

Key = tuple[object, ...] | None
"""All that a result follows from, besides our code. It is None if a plug-in's code makes it."""


def digest(values: Iterable[object]) -> str:
    """Returns the SHA-256 of arrays, and of other values by their `repr`."""
    total = hashlib.sha256()
    for value in values:
        data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    """A machine that only trains may lack the libraries of formats that it never reads."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in names}
    return {name: library.version for name, library in found.items() if library}


def _code_version() -> str:
    problems = importlib.util.find_spec(_PROBLEMS)
    assert problems and problems.origin
    folders = Path(__file__).parent, Path(problems.origin).parent
    sources = []
    for folder in folders:
        sources += [file.read_bytes() for file in sorted(folder.rglob("[!.]*.py"))]
    libraries = list(installed_versions(_LIBRARIES).values())
    return digest([*sources, *libraries, platform.python_version()])


CODE_VERSION = _code_version()
"""The digest of all the code that reads and tokenises. It is taken on import, so that a process
that outlives an edit stores nothing under the new code's name."""
