"""QK-clip (Kimi, 2025): after a step, it scales down the heads whose logits grew too large."""

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from moe_transformer.core.parameters import Arrays
from moe_transformer.layers.attention.base import MAX_LOGIT, Attention
from moe_transformer.models import Model
from moe_transformer.models.by_layer import LayerPaths, layer_modules


class QKClip:
    def __init__(self, model: Model) -> None:
        self._paths = LayerPaths(model)
        self._layers = {
            path: layer
            for path, layer in layer_modules(model).items()
            if isinstance(layer, Attention) and layer.config.qk_clip
        }

    def __call__(self, params: Arrays, maxima: Mapping[str, Array]) -> Arrays:
        factors = {}
        for path, layer in self._layers.items():
            logits_H = maxima[f"{path}/{MAX_LOGIT}"]
            limit = layer.config.qk_clip or 0
            for name, a in layer._projection.shrinking(limit / logits_H.clip(limit)).items():
                if name in vars(layer):
                    factors[f"{path}/{name}"] = a if name.startswith("b_") else a[None]
        stacked = self._paths.stack(factors, jnp.stack)
        return {
            p: (w * stacked[p]).astype(w.dtype) if p in stacked else w for p, w in params.items()
        }
