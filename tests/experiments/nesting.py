"""Plug-in layers that hold a `moe`, and pass on its statistics in different ways."""

import dataclasses

from moe_transformer import register
from moe_transformer.core.parameters import arrays, with_arrays
from moe_transformer.layers import Layer, Stats
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import abstract_model


class Renames(Layer):
    sections = MoE.sections

    def __init__(self, config, width, rngs):
        self.held = MoE(config, width, rngs)

    def __call__(self, x, context, state=None):
        return self.held(x, context, state)


class Drops(Renames):
    def __call__(self, x, context, state=None):
        return self.held(x, context, state)[0], state, Stats()


class Skips(Renames):
    def __call__(self, x, context, state=None):
        return x, state, Stats()


class Fixes(Renames):
    def __init__(self, config, width, rngs):
        super().__init__(config.override({"moe.num_experts": 4}), width, rngs)


def nested(run, kind, monkeypatch):
    """Gives a run with its `moe` inside this plug-in, and with the same weights."""
    assert "moe" in register.layer  # This loads the built-in entries first.
    monkeypatch.setitem(register.layer.plug_ins, "nest", kind)
    config = run.config.override({"model.layers": run.config.model.layers.replace("moe", "nest")})
    weights = {
        path.replace("moe_0/", "nest_0/held/").replace("moe_0_", "nest_0_"): array
        for path, array in arrays(run.model).items()
    }
    model = with_arrays(abstract_model(config, run.tokenizer.vocab_size), weights)
    return dataclasses.replace(run, config=config, model=model)
