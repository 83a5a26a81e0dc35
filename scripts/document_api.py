"""Writes docs/api.md from the docstrings of the public names. A test holds the two together."""

import ast
import importlib
import inspect
import itertools
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PACKAGES = (
    *("", ".layers", ".layers.attention", ".routing", ".models", ".data", ".decoding"),
    *(".runs", ".training", ".experiments", ".interop", ".kernels", ".kernels.attention"),
    *(".data.readers", ".optim", ".distributed.cluster"),
)
_ALIASES = {"State": "moe_transformer.layers.layer"}
"""Names for types, which have their docstring in the source of these modules."""


def page() -> str:
    """The page as ruff lays it out, since CI checks the format of the code in Markdown too."""
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(PAGE)]
    return subprocess.check_output(command, input="\n".join(_lines()) + "\n", encoding="utf-8")


def _lines() -> Iterator[str]:
    yield "# Python API"
    yield ""
    yield "`python scripts/document_api.py` writes this page from the docstrings."
    yield "An array's name ends in its [shape letters](architecture.md#shape-letters)."
    seen = []
    for package in PACKAGES:
        module = importlib.import_module(f"moe_transformer{package}")
        yield from ("", f"## {module.__name__.replace('.distributed', '')}")
        for name in module.__all__:
            thing = inspect.unwrap(getattr(module, name))
            if name in _ALIASES:
                yield from ("", f"### {name}", "", "```python", *_alias(name), "```")
            elif (inspect.isclass(thing) or inspect.isfunction(thing)) and thing not in seen:
                seen.append(thing)
                yield from ("", f"### {name}", "", "```python", *_stub(_definition(thing)), "```")


def _alias(name: str) -> Iterator[str]:
    source = ast.parse(inspect.getsource(importlib.import_module(_ALIASES[name])))
    for node, after in itertools.pairwise(source.body):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == name:
            assert isinstance(after, ast.Expr)
            yield from (ast.unparse(node), *_quoted(ast.literal_eval(after.value)))


def _definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _stub(node: Any) -> Iterator[str]:
    """The signature and docstring and, of a class, those of its public fields and methods."""
    if isinstance(node, ast.ClassDef):
        bases = ", ".join(map(ast.unparse, node.bases))
        yield f"class {node.name}({bases}):" if bases else f"class {node.name}:"
    else:
        marks = (ast.unparse(own).rpartition(".")[2] for own in node.decorator_list)
        yield from (f"@{mark}" for mark in marks if mark.endswith(("property", "method")))
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        yield f"def {node.name}({ast.unparse(node.args)}){returns}:"
    body = [*_quoted(ast.get_docstring(node)), *_members(node)]
    yield from (f"    {line}".rstrip() for line in body or ["..."])


def _members(node: Any) -> Iterator[str]:
    members = node.body if isinstance(node, ast.ClassDef) else []
    for member, after in itertools.pairwise([*members, None]):
        if isinstance(member, ast.AnnAssign) and ast.unparse(member.target)[0] != "_":
            yield ast.unparse(member)
            if isinstance(after, ast.Expr):
                yield from _quoted(inspect.cleandoc(ast.literal_eval(after.value)))
        elif isinstance(member, ast.Assign) and ast.unparse(member).split()[0].isupper():
            yield ast.unparse(member)  # An enumeration's member.
        elif isinstance(member, ast.FunctionDef) and (
            member.name[0] != "_" or member.name in ("__init__", "__call__")
        ):
            yield from ("", *_stub(member))


def _quoted(docstring: str | None) -> list[str]:
    return f'"""{docstring}"""'.splitlines() if docstring else []


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
