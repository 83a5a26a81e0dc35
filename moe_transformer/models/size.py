"""Counts a model's parameters and FLOPs from its shapes."""

import math

from flax import nnx

from moe_transformer.layers import Layer
from moe_transformer.models.model import Model
from moe_transformer.parameters import active_size, matmul_flops, variables


def model_size(model: Model, length: int) -> dict[str, int]:
    """`params_total`; `params_active`, with the embeddings; and forward `flops_per_token`.

    A multiply-add is 2 FLOPs. Only matmuls count, and a training step costs three times as many.
    `length` is that of a text. An image that is generated has its own.
    """
    total, active, length = 0, 0.0, getattr(model.tasks[0].targets, "size", length)
    layers = {"/".join(map(str, k)): m for k, m in nnx.iter_graph(model) if isinstance(m, Layer)}
    wrapped = {f"{path}/inner/": m.inner_share for path, m in layers.items() if m.wraps}

    def share(path: str) -> float:
        """Of the tokens, those that get this far."""
        return math.prod(part for prefix, part in wrapped.items() if path.startswith(prefix))

    flops = sum(share(p) * m.mixing_flops(math.ceil(share(p) * length)) for p, m in layers.items())
    for path, param in variables(model, nnx.Param).items():
        total += param.get_raw_value().size
        active += share(path) * active_size(param)
        flops += share(path) * matmul_flops(param)
    return {"params_total": total, "params_active": round(active), "flops_per_token": round(flops)}
