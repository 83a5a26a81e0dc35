"""The dense feed-forward layer."""

from typing import Annotated

from flax import nnx
from jax import Array
from pydantic import AfterValidator

from moe_transformer.config import Count, Experiment, Rate, Section
from moe_transformer.context import Context
from moe_transformer.errors import suggest
from moe_transformer.kernels import ACTIVATIONS
from moe_transformer.layers.layer import Layer, State, Stats
from moe_transformer.parameters import project, weight
from moe_transformer.registry import register


def _known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise ValueError(f"there is no such activation. {suggest(name, ACTIVATIONS)}")
    return name


Activation = Annotated[str, AfterValidator(_known_activation)]


@register.section("ffn")
class FFNConfig(Section):
    hidden_size: Count = 512
    """The width between the two projections."""
    activation: Activation = "silu"
    """relu, relu2, gelu, gelu_tanh or silu."""
    gated: bool = True
    """Whether hidden = act(x @ w_gate) * (x @ w_in), rather than act(x @ w_in)."""
    dropout: Rate = 0.0
    """Dropout on the hidden units."""


@register.layer("ffn")
class FFN(Layer):
    """A feed-forward network with one hidden layer, plain or gated."""

    sections = (FFNConfig,)

    def __init__(self, config: Experiment, width: int, rngs: nnx.Rngs):
        self.config = config[FFNConfig]
        hidden = self.config.hidden_size
        self.w_in = weight(rngs, (width, hidden), ("width", "hidden"))
        self.w_out = weight(rngs, (hidden, width), ("hidden", "width"))
        if self.config.gated:
            self.w_gate = weight(rngs, (width, hidden), ("width", "hidden"))

    def __call__(
        self, x_BxLxD: Array, context: Context, state: State = None
    ) -> tuple[Array, State, Stats]:
        activation = ACTIVATIONS[self.config.activation]
        h_BxLxF = project(x_BxLxD, self.w_in)
        if self.config.gated:
            h_BxLxF *= activation(project(x_BxLxD, self.w_gate))
        else:
            h_BxLxF = activation(h_BxLxF)
        return project(context.dropout(h_BxLxF, self.config.dropout), self.w_out), state, Stats()
