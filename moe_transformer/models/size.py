"""Counts a model's parameters and FLOPs from its shapes."""

from flax import nnx

from moe_transformer.layers import Layer
from moe_transformer.models.model import Model
from moe_transformer.parameters import variables


def model_size(model: Model, length: int) -> dict[str, int]:
    """`params_total`; `params_active`, with the embeddings; and forward `flops_per_token`.

    A multiply-add is 2 FLOPs. Only matmuls count, and a training step costs three times as many.
    `length` is that of a text. An image that is generated has its own.
    """
    total, active, length = 0, 0.0, getattr(model.tasks[0].targets, "size", length)
    flops = sum(m.mixing_flops(length) for _, m in nnx.iter_graph(model) if isinstance(m, Layer))
    for param in variables(model, nnx.Param).values():
        array, metadata = param.get_value(), param.get_metadata()
        used = array.size * metadata.get("active", 1)
        total += array.size
        active += used
        if array.ndim > 1 and not metadata.get("lookup"):
            flops += 2 * used
    return {"params_total": total, "params_active": round(active), "flops_per_token": round(flops)}
