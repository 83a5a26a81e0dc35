"""Loads the stored cases, and builds this project's layers around their weights."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_transformer import Experiment, register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.layers import Context

FOLDER = Path(os.environ.get("MOE_REFERENCE_DIR") or Path(__file__).parent / "vectors")


def cases(pattern):
    """Runs a test once for each matching file, as `case`. Its scalars are Python's."""
    paths = sorted(FOLDER.glob(f"{pattern}.npz"))
    assert paths, f"{FOLDER} has no {pattern}.npz"
    loaded = [{k: a if a.ndim else a.item() for k, a in np.load(p).items()} for p in paths]
    return pytest.mark.parametrize("case", loaded, ids=[path.stem for path in paths])


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def whole(x, **fields):
    """The context in which each row of `x` is one document."""
    rows = x.shape[:2]
    positions = jnp.broadcast_to(jnp.arange(rows[1]), rows)
    return Context(positions=positions, segments=jnp.ones(rows, int), **fields)


def holding(module, weights):
    assert {k: v.shape for k, v in arrays(module).items()} == {
        k: v.shape for k, v in weights.items()
    }
    return with_arrays(module, {k: jnp.asarray(v, jnp.float32) for k, v in weights.items()})


def layer(name, width, settings, weights):
    return holding(register.layer[name](Experiment(settings), width, nnx.Rngs(0)), weights)


def check_output_and_gradient(f, case, *, output="y", wrt="x"):
    y, pull_back = jax.vjp(jax.jit(f), jnp.asarray(case[wrt]))
    close(y, case[output])
    close(pull_back(jnp.asarray(case["cotangent"]))[0], case[f"grad_{wrt}"])
