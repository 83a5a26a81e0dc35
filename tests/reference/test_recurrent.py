import jax
import jax.numpy as jnp
import numpy as np

from moe_transformer.core.parameters import arrays
from tests.reference.vectors import cases, close, layer, whole


def ragged(x, lengths, **fields):
    valid = np.arange(x.shape[1]) < lengths[:, None]
    return whole(x, **fields).replace(segments=jnp.asarray(valid, int))


def widened(a, *sizes):
    """With zeros up to `sizes` on its last axes."""
    sizes = (*a.shape[: a.ndim - len(sizes)], *sizes)
    return jnp.pad(a, [(0, size - n) for size, n in zip(sizes, a.shape, strict=True)])


def cell(case, prefix, width):
    """The settings and the weights of the case's LSTM."""
    has_mi, has_norm = "mi_alpha" in case, "ln_scale" in case
    settings = {"hidden_size": len(case["w_h"]), "forget_bias": case["forget_bias"]}
    settings |= {"multiplicative": has_mi, "layer_norm": has_norm}
    weights = {
        "input/w": widened(case["w_x"], width, len(case["b_x"])),
        "input/b": case["b_x"] + (0 if has_mi else case["b_h"]),
        "w_h": case["w_h"],
    }
    if has_mi:
        weights |= {name: case[f"mi_{name}"] for name in ("alpha", "beta_h", "beta_x", "bias")}
        weights["b_h"] = case["b_h"]
    if has_norm:
        weights |= {"norm/scale": case["ln_scale"], "norm/bias": case["ln_bias"]}
    return {"lstm": settings}, {f"{prefix}/{name}": w for name, w in weights.items()}


@cases("lstm*")
def test_lstm(case):
    (_, length, inputs), size = case["x"].shape, len(case["w_h"])
    width = max(inputs, size)
    settings, weights = cell(case, "forward", width)
    lstm = layer("lstm", width, settings, weights | {"w_out": np.eye(size, width)})
    context = ragged(case["x"], case["lengths"])
    # The original can zero a finished row, where ours always holds it.
    shown = context.valid[..., None] if case["drop_states"] else 1

    def run(x):
        y, state, _ = lstm(widened(x, width), context, (case["h0"], case["c0"]))
        return y[..., :size] * shown, state

    y, pull_back, (h, c) = jax.vjp(jax.jit(run), case["x"], has_aux=True)
    close(y, case["y"])
    close(pull_back(case["cotangent"])[0], case["grad_x"])
    kept = (case["lengths"] == length)[:, None] if case["drop_states"] else 1
    close(h * kept, case["h_final"])
    close(c * kept, case["c_final"])


@cases("rnn_attention_*")
def test_attention_lstm(case):
    size, memory_width, valid = len(case["w_h"]), case["memory"].shape[-1], case["valid"]
    outputs = size + memory_width
    width = max(outputs, case["x"].shape[-1], len(case["att_b_query"]))
    scores = {"att_w_coverage": "coverage", "att_w_prev": "recurrent", "att_v": "additive"}
    score = next((name for key, name in scores.items() if key in case), "dot")
    settings, weights = cell(case, "cell", width)
    # The biases of the additive score only ever meet in one sum.
    bias = sum(case.get(f"att_b_{name}", 0) for name in ("query", "memory", "prev"))
    weights |= {
        "w_attended": widened(case["w_context"], width, 4 * size),
        "query/w": widened(case["att_w_query"], width),
        "query/b": widened(bias, width),
        "w_out": np.eye(size + width, width),
    }
    squares = {"w_keys": "att_w_memory", "w_previous": "att_w_prev", "coverage/w": "att_w_coverage"}
    weights |= {k: widened(case[name], width, width) for k, name in squares.items() if name in case}
    if score != "dot":
        weights["w_score"] = widened(case["att_v"], width)[:, None]
    if score == "coverage":
        weights["coverage/b"] = widened(case["att_b_coverage"], width)
    lstm = layer("attention_lstm", width, settings | {"attention_lstm.score": score}, weights)
    segments = ragged(case["memory"], case["memory_lengths"]).segments

    def run(x, memory):
        context = ragged(x, case["lengths"], memory=widened(memory, width))
        carry, held = lstm.init_state(context.replace(memory_segments=segments), 0, x.dtype)
        start = (case["h0"], case["c0"]), widened(case["context0"], width), carry.coverage_BxS
        y, (carry, _), _ = lstm(widened(x, width), context, (type(carry)(*start), held))
        return y[..., :outputs], carry.coverage_BxS

    y, pull_back, coverage = jax.vjp(jax.jit(run), case["x"], case["memory"], has_aux=True)
    close(y[valid], case["y"][valid])
    for found, name in zip(pull_back(case["cotangent"]), ("grad_x", "grad_memory"), strict=True):
        close(found, case[name])
    if score == "coverage":
        close(coverage, case["coverage"][np.arange(len(y)), case["lengths"] - 1])


@cases("lconv_*")
def test_lconv(case):
    width, has_statistics = case["x"].shape[-1], "norm_mean" in case
    norm, kind = ("norm", "layer") if case["causal"] else ("batch_norm", "batch")
    own = {"kernel": len(case["depthwise"]), "normalization": kind, "epsilon": case["norm_epsilon"]}
    weights = {f"{n}/{p}": case[f"{p}_{n}"] for n in ("value", "gate", "out") for p in "wb"}
    for part in ("scale", "bias"):
        weights |= {f"pre/{part}": case[f"ln_{part}"], f"{norm}/{part}": case[f"norm_{part}"]}
    if kind == "batch":
        weights[f"{norm}/mean"] = case.get("norm_mean", np.zeros(width))
        weights[f"{norm}/var"] = case.get("norm_variance", np.ones(width))
    settings = {"lconv": own, "norm": {"kind": "layer", "epsilon": case["ln_epsilon"]}}
    train = kind == "batch" and not has_statistics
    context = ragged(case["x"], case["lengths"], causal=case["causal"], train=train)

    def run(x):
        lconv = layer("lconv", width, settings, weights | {"taps": case["depthwise"]})
        return lconv(x, context)[0], arrays(lconv).get("batch_norm/mean", jnp.zeros(1))

    y, pull_back, mean = jax.vjp(jax.jit(run), case["x"], has_aux=True)
    close(y[case["valid"]], case["y"][case["valid"]])
    close(pull_back(case["cotangent"])[0], case["grad_x"])
    assert (mean != weights.get("batch_norm/mean", 0)).any() == train
