"""Lists the public surface, a line for each thing that a program may rely on."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import typer

import moe_transformer as moe
from moe_transformer.cli import _app
from moe_transformer.core.registry import Registry

PINNED = Path(__file__).with_name("names.txt")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("moe_transformer")


def arguments(name, function):
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name not in ("self", "cls"):
            is_plain = isinstance(p.default, str | int | float | tuple | None)
            at = f"{place}: " * (p.kind == p.POSITIONAL_OR_KEYWORD)
            yield f"{name}({at}{p.name}{f'={p.default!r}' * is_plain})"


def python_names():
    packages = [found.name for found in pkgutil.iter_modules(moe.__path__) if found.ispkg]
    inner = ["layers.attention", "kernels.attention"]
    for module in [
        moe,
        *(importlib.import_module(f"moe_transformer.{p}") for p in packages + inner),
    ]:
        for short in getattr(module, "__all__", ()):
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isfunction(thing):
                yield from arguments(name, thing)
            elif inspect.isclass(thing) and is_ours(thing):
                for member in {*vars(thing), *inspect.get_annotations(thing)}:
                    value = vars(thing).get(member)
                    if member == "__init__" or not member.startswith(("_", "model_config")):
                        is_method = inspect.isfunction(value)
                        full = f"{name}.{member}"
                        yield from arguments(full, value) if is_method else [full]


def surface():
    yield from python_names()
    for name, command in typer.main.get_command(_app).commands.items():
        yield from (f"moe {name} {flag}" for option in command.params for flag in option.opts)
    for kind, registry in vars(moe.register).items():
        if isinstance(registry, Registry):
            yield from (f"{kind} {name}" for name in registry if is_ours(registry[name]))
    for name in moe.register.section:
        if is_ours(section := moe.register.section[name]):
            yield from (f"--set {name}.{field}" for field in section.model_fields)


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines(), *surface()}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
