"""Names for everything that a config or a command can ask for, and the loading of plug-ins."""

import contextlib
import contextvars
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.plug_in_files import USER_PACKAGE, keep_source

_T = TypeVar("_T")
_replacements = contextvars.ContextVar[set[str]]("replacements")
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Registry:
    """The entries of one kind. Call it to decorate an entry, and index it to look one up.

    A user's entry may take a built-in's name. A run records the plug-ins that it uses.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.built_ins: dict[str, Any] = {}
        self.plug_ins: dict[str, Any] = {}

    @overload
    def __call__(self, entry: str) -> Callable[[_T], _T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, entry: _T) -> _T: ...
    def __call__(self, entry: Any) -> Any:
        """`@register.layer("name")`, or bare `@register.layer` for its own name in snake case."""
        if isinstance(entry, str):
            return functools.partial(self._add, entry)
        return self._add(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", entry.__name__).lower(), entry)

    def _add(self, name: str, entry: _T) -> _T:
        if not NAME.fullmatch(name):
            raise UserError(f"{name!r} cannot name a {self._kind}: use letters, digits and _.")
        entries = self.built_ins if is_built_in(entry) else self.plug_ins
        # A notebook cell that runs again redefines its own entry, which is no clash.
        if _origin(entries.get(name, entry)) != _origin(entry):
            raise UserError(
                f"the {self._kind} {name} is registered twice: "
                f"by {_origin(entries[name])} and by {_origin(entry)}."
            )
        entries[name] = entry
        if entries is self.plug_ins:
            keep_source(entry.__module__)
        return entry

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UserError(
                f"{name} is not a registered {self._kind}. {suggest(name, self)} "
                "Your own need --user-dir."
            )
        if name in self.plug_ins and name in self.built_ins:
            _replacements.get(set()).add(f"{self._kind} {name}")
        return self.plug_ins.get(name) or self.built_ins[name]

    def __contains__(self, name: object) -> bool:
        _load_installed()
        return name in self.plug_ins or name in self.built_ins

    def __iter__(self) -> Iterator[str]:
        _load_installed()
        return iter(sorted(self.built_ins | self.plug_ins))


class register:
    """The registries. docs/extending.md says what each entry must be."""

    problem = Registry("problem")
    reader = Registry("reader")
    hparams = Registry("hparam set")
    sweep = Registry("sweep")
    model = Registry("model")
    layer = Registry("layer")
    residual = Registry("residual rule")
    router = Registry("router")
    expert = Registry("expert type")
    balance_loss = Registry("balance loss")
    optimizer = Registry("optimizer")
    initializer = Registry("initialiser")
    objective = Registry("objective")
    reward = Registry("reward")
    loss = Registry("loss")
    schedule = Registry("schedule")
    tokenizer = Registry("tokenizer")
    metric = Registry("metric")
    family = Registry("Hugging Face family")
    section = Registry("config section")


def is_built_in(entry: Any) -> bool:
    package = entry.__module__.partition(".")[0]
    return package in ("moe_transformer", "moe_transformer_problems", "moe_transformer_hparams")


@contextlib.contextmanager
def replacements_looked_up() -> Iterator[set[str]]:
    """Collects the look-ups that give a plug-in in a built-in's place, as in "router top_k"."""
    replaced: set[str] = set()
    token = _replacements.set(replaced)
    try:
        yield replaced
    finally:
        _replacements.reset(token)


def plug_ins_named(sections: Mapping[str, Mapping[str, Any]], *names: str | None) -> dict[str, Any]:
    """The plug-ins that these settings, or `names`, may refer to. A key is a kind and a name."""
    values = [list(section.values()) for section in sections.values()]
    words = sorted({*sections, *filter(None, names), *NAME.findall(json.dumps(values))})
    return {
        f"{kind} {word}": registry[word]
        for kind, registry in vars(register).items()
        if isinstance(registry, Registry) and kind not in ("hparams", "sweep")
        for word in words
        if word in registry and not is_built_in(registry[word])
    }


def _origin(entry: Any) -> str:
    return f"{entry.__module__}.{entry.__qualname__}"


@functools.cache
def _entry_points() -> importlib.metadata.EntryPoints:
    return importlib.metadata.entry_points(group="moe_transformer")


@functools.cache
def _load_installed() -> None:
    """Runs at the first look-up, so that importing this file does not import JAX."""
    for package in ("data", "models", "optim", "evaluation", "training", "interop"):
        importlib.import_module(f"moe_transformer.{package}")
    for entry_point in _entry_points():
        entry_point.load()


def user_dirs() -> list[str]:
    """Those that have been loaded."""
    tops = (m for name, m in list(sys.modules.items()) if name.startswith(USER_PACKAGE))
    return [module.__path__[0] for module in tops if "." not in module.__name__]


def load_user_dir(path: str | Path) -> None:
    """Imports a folder of plug-ins: as a package if it has `__init__.py`, else each file in it."""
    folder = Path(path).resolve()
    if not folder.is_dir():
        raise UserError(f"--user-dir {path} is not a folder.")
    _load_installed()
    # A private package name keeps a user's `hparams.py` or `random.py` from hiding another module.
    package = USER_PACKAGE + re.sub(r"\W", "_", str(folder))
    if package in sys.modules:
        return
    init = folder / "__init__.py"
    files = sorted(folder.glob("[!.]*.py"))
    if not files:
        raise UserError(f"--user-dir {path} has no Python files.")
    spec = importlib.util.spec_from_file_location(package, init)
    assert spec and spec.loader
    sys.modules[package] = module = importlib.util.module_from_spec(spec)
    try:
        if init in files:
            spec.loader.exec_module(module)
        else:
            for file in files:
                importlib.import_module(f"{package}.{file.stem}")
    except Exception as error:
        del sys.modules[package]
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f"{f.filename}, line {f.lineno}" for f in frames if folder in Path(f.filename).parents
        ]
        where = own[-1] if own else f"--user-dir {path}"
        raise UserError(f"{where}: {type(error).__name__}: {error}") from error
    keep_source(package)
