"""Names for everything that a config or a command can ask for, and the loading of plug-ins."""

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

from moe_transformer.errors import UserError, suggest
from moe_transformer.plug_in_files import USER_PACKAGE, remember

_T = TypeVar("_T")
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Registry:
    """The entries of one kind. Call it to decorate an entry, and index it to look one up.

    The `later` names were free in release 1, so a plug-in may have one. Ours is then builtin_NAME.
    """

    def __init__(self, kind: str, later: str = "") -> None:
        self._kind, self._later = kind, later.split()
        self._entries: dict[str, Any] = {}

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
        if not is_built_in(entry):
            remember(entry.__module__)
        old = self._entries.get(name, entry)
        if name in self._later and is_built_in(old) != is_built_in(entry):
            pair = sorted((old, entry), key=is_built_in)
            self._entries[name], self._entries[f"builtin_{name}"] = pair
            return entry
        # A notebook cell that runs again redefines its own entry, which is no clash.
        if _origin(old) != _origin(entry):
            raise UserError(
                f"the {self._kind} {name} is registered twice: "
                f"by {_origin(self._entries[name])} and by {_origin(entry)}."
            )
        self._entries[name] = entry
        return entry

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UserError(
                f"{name} is not a registered {self._kind}. {suggest(name, self)} "
                "Your own need --user-dir."
            )
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        _load_installed()
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        _load_installed()
        return iter(sorted(self._entries))


class register:
    """The registries. docs/extending.md says what each entry must be."""

    problem = Registry("problem", "blend chat tokens")
    hparams = Registry(
        "hparam set",
        "attention_lm_moe_gpu attention_lm_moe_quickstart attention_lm_moe_shakespeare_quick "
        "attention_lm_moe_wikitext_muon deepseek_v3 deepseek_v3_laptop gpt_oss_20b gpt_oss_laptop "
        "qwen3_next_80b_a3b qwen3_next_laptop",
    )
    sweep = Registry("sweep", "architectures router_baselines scaling_ladder")
    model = Registry("model")
    layer = Registry("layer", "gated_delta mla")
    router = Registry("router", "relu top_p zero_experts")
    expert = Registry("expert type")
    balance_loss = Registry("balance loss")
    optimizer = Registry("optimizer")
    initializer = Registry("initialiser")
    objective = Registry("objective")
    loss = Registry("loss")
    schedule = Registry("schedule")
    tokenizer = Registry("tokenizer")
    metric = Registry("metric")
    family = Registry("Hugging Face family")
    section = Registry("config section", "distill gated_delta lora mla mtp relu top_p zero_experts")


def is_built_in(entry: Any) -> bool:
    package = entry.__module__.partition(".")[0]
    return package in ("moe_transformer", "moe_transformer_problems", "moe_transformer_hparams")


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
    remember(package)
