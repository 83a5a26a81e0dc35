"""Digests of code that ignore what cannot change its results."""

import ast
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from moe_transformer.core.registry import NAME
from moe_transformer.data.provenance import digest

_COMMUTATIVE = "add", "add_any", "mul", "max", "min", "and", "or"
_LABELS = "name", "debug_info", "name_and_src_info", "metadata"
"""The parameters of an operation that only say where it was written."""


def program_digest(f: Callable[..., Any], *arguments: Any) -> str:
    """That of the operations which `f`'s results follow from. It is traced, and never run.

    Names, unused work and the order of independent statements make no difference.
    """
    traced = jax.make_jaxpr(f)(*arguments)
    return digest(_outputs(traced, range(len(traced.in_avals))))


def source_digest(sources: Iterable[bytes], names: Iterable[str]) -> str:
    """That of the statements in these Python files which the definitions of `names` may reach.

    Comments, docstrings, layout and unrelated definitions make no difference.
    """
    unreached = [_Statement(node) for source in sources for node in ast.parse(source).body]
    words, reached = set(names), []
    while found := [each for each in unreached if not each.defines or each.defines & words]:
        unreached = [each for each in unreached if each not in found]
        reached += [each.text for each in found]
        words.update(*(NAME.findall(each.text) for each in found))
    return digest(sorted(filter(None, reached)))


class _Statement:
    """A top-level statement. One that `defines` no name may do anything, so it always counts."""

    def __init__(self, node: ast.stmt) -> None:
        self.defines: set[str] = set()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            self.defines = {node.name}
        elif isinstance(node, ast.Import | ast.ImportFrom) and node.names[0].name != "*":
            self.defines = {(each.asname or each.name).partition(".")[0] for each in node.names}
        elif isinstance(node, ast.Assign) and all(isinstance(t, ast.Name) for t in node.targets):
            self.defines = {ast.unparse(target) for target in node.targets}
        bare = _WithoutDocstrings().visit(node)
        self.text = ast.unparse(bare) if bare else ""


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _outputs(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    """A digest for each result of a jaxpr, given one for each of its arguments."""
    jaxpr = getattr(closed, "jaxpr", closed)
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ())), strict=True)

    def read(variable: Any) -> Any:
        return _constant(variable.val) if isinstance(variable, Literal) else values[variable]

    for eqn in jaxpr.eqns:
        operation, operands = eqn.primitive.name, [read(variable) for variable in eqn.invars]
        if "callback" in operation:
            raise NotImplementedError("a trace does not show what a Python callback does.")
        if operation == "jit":
            values |= zip(eqn.outvars, _outputs(eqn.params["jaxpr"], operands), strict=True)
            continue
        operands = sorted(operands, key=str) if operation in _COMMUTATIVE else operands
        parameters = [(k, _parameter(v)) for k, v in sorted(eqn.params.items()) if k not in _LABELS]
        for index, variable in enumerate(eqn.outvars):
            values[variable] = digest([operation, operands, parameters, index, str(variable.aval)])
    return [read(variable) for variable in jaxpr.outvars]


def _parameter(value: Any) -> Any:
    if hasattr(value, "eqns"):
        return _outputs(value, range(len(getattr(value, "jaxpr", value).invars)))
    if isinstance(value, tuple | list):
        return [_parameter(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if callable(value) or hasattr(value, "call_wrapped"):  # A rule for derivatives, or a policy.
        return None
    return re.sub(r"0x[0-9a-f]+", "", repr(value))


def _constant(value: Any) -> str:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
