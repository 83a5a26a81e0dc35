"""Two ways to update a state or leave it alone. Each holds less memory for one kind of state.

`cond` holds more than either. scripts/bench_memory.py shows the effect of a change.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import optax
from jax import Array

_S = TypeVar("_S")


def by_loop(skips: Array, update: Callable[[_S, Any], _S], state: _S, inputs: Any) -> _S:
    """One turn or none. Moments are then updated in place."""

    def turn(number: Array, state: _S) -> _S:
        # Without the barrier, the compiler works on the inputs before the loop, and stores that.
        return update(state, jax.lax.optimization_barrier((inputs, number))[0])

    return jax.lax.fori_loop(0, 1 - skips, turn, state)


def by_choice(skips: Array, update: Callable[[_S, Any], _S], state: _S, inputs: Any) -> _S:
    """It copies moments, which diet experts hardly have, and fuses with their rounding."""
    return optax.tree.where(skips, state, update(state, inputs))
