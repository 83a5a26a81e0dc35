"""Matmuls of a few rows on a GPU, as in a step of decoding, where reading weights is all the cost.

They are written so that XLA fuses the choice of a layer or an expert, and any cast, into the
operation that reads the weights. As it is usually written, it would first copy them.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.core.sharding import shards

MOST_ROWS = 128
"""An H100 multiplies about 300 rows by a matrix in the time that it takes to read it."""


def matmul(a_RxI: Array, w_IxO: Array, precision: lax.PrecisionLike = None) -> Array:
    """Returns float32, of operands rounded to the dtype of `a`. Both may have leading axes."""
    if w_IxO.dtype.itemsize > a_RxI.dtype.itemsize:  # A matmul takes in no cast that narrows.
        bits = jnp.finfo(a_RxI.dtype)
        a_RxI, w_IxO = a_RxI.astype(w_IxO.dtype), lax.reduce_precision(w_IxO, bits.nexp, bits.nmant)
    # XLA would store the products of a device's single row.
    copies = 1 + (a_RxI.shape[-2] <= shards("batch", jax.sharding.get_abstract_mesh()))
    a_RxI, w_IxO = a_RxI.repeat(copies, -2), w_IxO.astype(a_RxI.dtype)
    y_RxO = jnp.matmul(a_RxI, w_IxO, precision=precision, preferred_element_type=jnp.float32)
    return y_RxO[..., ::copies, :]


def row_by_row(a_Nx1xI: Array, w_NxIxO: Array) -> Array:
    """As `matmul`, with a matrix for each row. A sum also takes in a gather, and unpacking."""
    a_NxIx1, w_NxIxO = (m.astype(a_Nx1xI.dtype).astype(jnp.float32) for m in (a_Nx1xI.mT, w_NxIxO))
    return (a_NxIx1 * w_NxIxO).sum(-2, keepdims=True)
