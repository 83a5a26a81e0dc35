"""The expert FFN in float64 NumPy, one assignment at a time, and random inputs for it."""

import math

import numpy as np

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def oracle(ids, x, gates, w_in, w_out, w_gate=None, w_hidden=(), activation="silu"):
    act = ACTIVATIONS[activation]
    y = np.zeros(x.shape)
    for (t, k), e in np.ndenumerate(ids):
        if 0 <= e < len(w_in):
            row = x[t].astype(np.float64)
            h = act(row @ w_in[e]) if w_gate is None else act(row @ w_gate[e]) * (row @ w_in[e])
            for w in w_hidden:
                h = act(h @ w[e])
            y[t] += gates[t, k] * (h @ w_out[e])
    return y


def random_arrays(tokens, k, experts, width=6, hidden=(10,), gated=True, seed=0):
    """Every differentiable argument of `expert_ffn`, by name."""
    rng = np.random.default_rng(seed)

    def matrices(rows, columns):
        return rng.standard_normal((experts, rows, columns), np.float32) / math.sqrt(rows)

    return {
        "x": rng.standard_normal((tokens, width), np.float32),
        "gates": rng.standard_normal((tokens, k), np.float32),
        "w_in": matrices(width, hidden[0]),
        "w_gate": matrices(width, hidden[0]) if gated else None,
        "w_hidden": [matrices(hidden[i], hidden[i + 1]) for i in range(len(hidden) - 1)],
        "w_out": matrices(hidden[-1], width),
    }


def random_ids(tokens, k, experts, seed=0):
    """Uneven loads, with duplicates in a row and some -1."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(experts + 1, 0.7))
    return rng.choice(np.arange(-1, experts, dtype=np.int32), (tokens, k), p=shares)
