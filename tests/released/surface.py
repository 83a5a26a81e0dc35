"""Lists what the manual promises, a line for each thing that a program may rely on."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import typer

import moe_transformer as moe
from moe_transformer.cli import _app
from moe_transformer.core.registry import Registry
from scripts.document_api import PACKAGES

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


def shown_members(kind):
    """The methods and the annotated fields, which docs/api.md shows."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    methods = [node.name for node in definition.body if isinstance(node, ast.FunctionDef)]
    return {*methods, *inspect.get_annotations(kind)}


def python_names():
    for package in PACKAGES:
        module = importlib.import_module(f"moe_transformer{package}")
        for short in getattr(module, "__all__", ()):
            name, thing = (
                f"{module.__name__}.{short}".replace(".distributed", ""),
                getattr(module, short),
            )
            yield name
            if inspect.isfunction(thing):
                yield from arguments(name, thing)
            elif inspect.isclass(thing) and is_ours(thing):
                for member in shown_members(thing):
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
            yield from (f"{kind} {name}" for name in registry if name in registry.built_ins)
    for name in moe.register.section:
        if is_ours(section := moe.register.section[name]):
            yield from (f"--set {name}.{field}" for field in section.model_fields)


def without_upgrade_step(lines):
    """Those whose name the newest release's changelog does not have as code."""
    newest = (PINNED.parents[2] / "CHANGELOG.md").read_text().split("\n## ")[1]
    named = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.*?)`", newest))))
    return {line for line in lines if named.isdisjoint(names_in(line))}


def names_in(line):
    """The line's last name and, if it is an argument's, that of its function."""
    thing, _, argument = line.partition("(")
    return [re.findall(r"[\w-]+", thing)[-1], *re.findall(r"[a-z_]\w*", argument)[:1]]


if __name__ == "__main__":
    now = set(surface())
    kept = without_upgrade_step(set(PINNED.read_text().splitlines()) - now)
    PINNED.write_text("".join(f"{line}\n" for line in sorted(now | kept)))
    for line in sorted(kept):
        print(f"{line} is gone, and the changelog has no upgrade step for it.")
