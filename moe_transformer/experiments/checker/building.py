"""Builds what the user named: a layer string, a router or an hparam set."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from moe_transformer.core import config as configs
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import Context
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays, is_param, variables
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Label
from moe_transformer.experiments.checker.documents import VOCAB_SIZE
from moe_transformer.experiments.checker.excused import bypass_excused
from moe_transformer.layers import Layer, State, Stats
from moe_transformer.models import Batch, Stack, build_model, layer_string

_WIDTH = 32
_INNER = "global"
"""What a wrapping layer gets: it mixes positions, and has a decode state to pass on."""


class WholeModel(Layer):
    """A model on its body's usual task, under the layer contract: tokens in, logits out.

    A document's input is made from its memory, which follows it wherever it is moved.
    """

    def __init__(self, config: Experiment):
        self.model = build_model(config, VOCAB_SIZE)

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        if context.causal != self.model.causal:
            raise UserError(f"this model is {'' if self.model.causal else 'not '}causal.")
        x_BxLxD, state, stats = self.model(self._batch(context), state, key=context.key)
        return self.model.logits(x_BxLxD)[..., :VOCAB_SIZE], state, stats

    def init_state(self, context: Context, max_length: int, dtype: Any) -> State:
        return self.model.init_state(self._batch(context), max_length)

    def _batch(self, context: Context) -> Batch:
        assert context.memory is not None and context.memory_segments is not None
        segments_BxS = context.memory_segments
        ids_BxS = context.memory.argmax(-1) % VOCAB_SIZE
        slots_S = jnp.arange(segments_BxS.shape[1])
        firsts_BxS = jnp.diff(segments_BxS, prepend=0) != 0
        starts_BxS = jax.lax.cummax(jnp.where(firsts_BxS, slots_S, 0), 1)
        if isinstance(self.model.tasks[0].inputs, Label):  # One class serves a whole row.
            ids_BxS = jnp.ones((len(ids_BxS), 1), int)
        return {
            "tokens": context.tokens,
            "positions": context.positions,
            "segments": context.segments,
            "inputs": ids_BxS,
            "input_segments": segments_BxS,
            "input_positions": (slots_S - starts_BxS) * (segments_BxS > 0),
        }


def configure(
    layer: str | None,
    router: str | None,
    hparams: str | Experiment | None,
    settings: Mapping[str, Any],
) -> tuple[str, Experiment]:
    """A title for the report, and the config to build."""
    if isinstance(hparams, Experiment):
        return "hparams", hparams.override(settings)
    if hparams is not None:
        return f"hparams {hparams}", configs.hparams(hparams).override(settings)

    layer = "moe" if layer is None else layer
    specs = [spec for block in layer_string.parse(layer) for spec in block]
    base: dict[str, Any] = {"model.hidden_size": _WIDTH}
    if len(specs) == 1 and not specs[0].inner:
        if register.layer[specs[0].name].wraps:
            layer = f"{layer}({_INNER})"
        else:  # Alone, it needs no norm, which would shrink the garbage in its padding.
            base |= {"model.preprocess": "none", "model.postprocess": "none"}
    chosen = {"model.layers": layer} | ({} if router is None else {"moe.router": router})
    title = f"layer {layer}" if router is None else f"router {router}"
    return title, Experiment(base | configs.flatten(settings, keep_empty=True) | chosen)


def build(config: Experiment, whole_model: bool, without: str | None, dtype: str) -> Layer:
    """It leaves out the layers that declare that they break the promise `without`."""
    config = config.override({"model.allow_noncausal": True, "model.dtype": dtype})
    width, layers = config.model.hidden_size, config.model.layers
    module = WholeModel(config) if whole_model else Stack(config, width, nnx.Rngs(0), layers)
    if without:
        bypass_excused(module, without)
    return module


def random_weights(module: Layer, seed: int) -> Arrays:
    """The initial values plus noise, so that a zero hides nothing and a chosen range is kept.

    They are all float32, as a 16-bit gradient would be rounded by more than the tolerance.
    """
    rng = np.random.default_rng(seed)
    weights: dict[str, Any] = {}
    for path, variable in variables(module).items():
        weights[path] = value = variable.get_raw_value()
        if is_param(variable):
            std = 0.5 * (value.shape[-2] if value.ndim > 1 else 4) ** -0.5
            weights[path] = (np.asarray(value, float) + rng.normal(0, std, value.shape)).astype(
                np.float32
            )
        elif value.dtype == np.float32 and not np.asarray(value).any():
            # A running statistic or a gate that training would move. It may have to be positive.
            weights[path] = rng.uniform(0.25, 0.75, value.shape).astype(np.float32)
    return weights
