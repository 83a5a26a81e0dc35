"""The dropless tile loop: gather a tile of one expert's tokens, multiply, and add back."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from moe_transformer.kernels.activations import Activation
from moe_transformer.kernels.tiles import (
    Groups,
    Tile,
    fold_tiles,
    group_by_expert,
    padded_rows,
    tile_sizes,
)
from moe_transformer.kernels.weights import Weights

# For each layer before w_out, its matrices or what they produce: two if it is gated, else one.
Layers = list[list[Array]]


@partial(jax.jit, static_argnums=(4, 5))
def cpu_ffn(
    x_TxD: Array, ids_TxK: Array, gates_TxK: Array, w: Weights, act: Activation, interpret: bool
) -> Array:
    first = [w.in_ExDxF] if w.gate_ExDxF is None else [w.in_ExDxF, w.gate_ExDxF]
    layers = [first, *([w_ExFxF] for w_ExFxF in w.hidden_ExFxF)]
    groups = group_by_expert(ids_TxK, w.num_experts)
    return _ffn(act, groups, x_TxD, gates_TxK, layers, w.out_ExFxD)


def _activate(act, pre):
    return act(pre[0]) if len(pre) == 1 else act(pre[1]) * pre[0]


def _dot(a, b, axes, dtype):
    return lax.dot_general(a.astype(dtype), b.astype(dtype), (((axes[0],), (axes[1],)), ((), ())), preferred_element_type=jnp.float32)


def _take(a, i):
    return a.at[i].get(mode="fill", fill_value=0)


def _forward(act, groups, x_TxD, gates_TxK, layers, w_out, save):
    n, E, dt = gates_TxK.size, w_out.shape[0], x_TxD.dtype
    sizes = tile_sizes(n, E)

    def step(tile, carry):
        y, saved = carry
        tok = tile.assignments_R // gates_TxK.shape[1]
        h = _take(x_TxD, tok)
        pres = []
        for layer in layers:
            pres.append([_dot(h, w[tile.expert], (1, 0), dt) for w in layer])
            h = _activate(act, pres[-1])
        g = _take(gates_TxK.ravel(), tile.assignments_R)[:, None]
        y = y.at[tok].add(_dot(h * g, w_out[tile.expert], (1, 0), dt), mode="drop")
        if save:
            saved = jax.tree.map(lambda s, p: lax.dynamic_update_slice_in_dim(s, p, tile.start, 0), saved, pres)
        return y, saved

    saved = jax.tree.map(lambda w: jnp.zeros((padded_rows(n, E, sizes), w.shape[2]), jnp.float32), layers) if save else []
    y, saved = fold_tiles(step, (jnp.zeros(x_TxD.shape, jnp.float32), saved), groups, sizes)
    return y.astype(dt), saved


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ffn(act, *args):
    return _forward(act, *args, save=False)[0]


def _fwd(act, *args):
    y, saved = _forward(act, *args, save=True)
    return y, (args, saved)


def _bwd(act, res, dy_TxD):
    (groups, x_TxD, gates_TxK, layers, w_out), saved = res
    n, E, dt = gates_TxK.size, w_out.shape[0], x_TxD.dtype

    def step(tile, carry):
        dx, dg, dlayers, dw_out = carry
        e, rows = tile.expert, tile.assignments_R.size
        add = lambda t, u: lax.dynamic_update_index_in_dim(t, t[e] + u, e, 0)
        tok = tile.assignments_R // gates_TxK.shape[1]
        pres = jax.tree.map(lambda s: lax.dynamic_slice_in_dim(s, tile.start, rows), saved)
        hs, vjps = zip(*(jax.vjp(partial(_activate, act), p) for p in pres))
        dy = _take(dy_TxD, tok)
        g = _take(gates_TxK.ravel(), tile.assignments_R)[:, None]
        dh = _dot(dy, w_out[e], (1, 1), dt)
        dg = dg.at[tile.assignments_R].set((dh * hs[-1]).sum(1), mode="drop")
        dw_out = add(dw_out, _dot(hs[-1] * g, dy, (0, 0), dt))
        dh = dh * g
        ins = [_take(x_TxD, tok), *hs]
        dlayers = list(dlayers)
        for i in reversed(range(len(layers))):
            (dp,) = vjps[i](dh)
            dlayers[i] = [add(t, _dot(ins[i], d, (0, 0), dt)) for t, d in zip(dlayers[i], dp)]
            dh = sum(_dot(d, w[e], (1, 1), dt) for d, w in zip(dp, layers[i]))
        return dx.at[tok].add(dh, mode="drop"), dg, dlayers, dw_out

    primals = (x_TxD, gates_TxK.ravel(), layers, w_out)
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.float32), primals)
    grads = fold_tiles(step, zeros, groups, tile_sizes(n, E))
    dx, dg, dl, dw = jax.tree.map(lambda g, p: g.astype(p.dtype), grads, primals)
    return None, dx, dg.reshape(gates_TxK.shape), dl, dw


_ffn.defvjp(_fwd, _bwd)
