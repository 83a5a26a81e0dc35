"""Keeps the import paths of release 1 working for modules that have moved since."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_ROOT = "moe_transformer."
_MOVED = {
    "cluster": "distributed.cluster",
    "layers.experts": "layers.moe.experts",
    "training.optimizers": "optim.optimizers",
    "training.schedules": "optim.schedules",
    "training.settings": "runs.settings",
}


class MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An entry of `sys.meta_path`. An old path gives the very module that the new one does."""

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:  # type: ignore[override]
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in _MOVED
        return importlib.machinery.ModuleSpec(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        new = _ROOT + _MOVED[module.__name__.removeprefix(_ROOT)]
        sys.modules[module.__name__] = importlib.import_module(new)
