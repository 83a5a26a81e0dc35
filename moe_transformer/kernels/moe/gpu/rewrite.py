"""Replaces the operations that activations and their derivatives use and Mosaic GPU lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal


def _erfc(x: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1e-6 in float32."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = 0.254829592 + t * (
        -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
    )
    tail = t * series * lax.exp(-x * x)
    return lax.select(x < 0, 2 - tail, tail)


SUBSTITUTES: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "copy": lambda x: x,
    "erf": lambda x: 1 - _erfc(x),
    "erfc": _erfc,
    "exp_neg_sq": lambda x: lax.exp(-x * x),  # In the derivative of erfc, from JAX 0.12.
}


def call_rewritten(function: Callable[..., Sequence[Array]], *args: Any) -> list[Array]:
    return _evaluate(jax.make_jaxpr(function)(*args), jax.tree.leaves(args))


def _evaluate(closed: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        inputs = read(eqn.invars)
        body = eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr")  # jit or custom_jvp
        name = body.jaxpr.debug_info.func_name if body else eqn.primitive.name
        results: Any
        if name in SUBSTITUTES:
            results = SUBSTITUTES[name](*inputs)
        elif body:
            results = _evaluate(body, inputs)
        else:
            results = eqn.primitive.bind(*inputs, **eqn.params)
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return read(jaxpr.outvars)
