"""What every layer and router knows about its input besides the vectors themselves."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:
    from moe_transformer.kernels.choice import Kernels


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Context:
    """The same fields serve training, prefill and one-token decoding."""

    positions: Array
    """[B, L]: each token's place in its document, from 0."""
    segments: Array
    """[B, L]: which document of its row a token belongs to. Each is one run. 0 is padding."""
    causal: bool = _static(True)
    """Whether an output may depend only on the inputs up to its own position."""
    train: bool = _static(False)
    """Whether noise and dropout are on."""
    key: Array | None = None
    """The random key of this step and layer. Training has one."""
    ends_step: Array | bool = True
    """Whether this micro-batch is the last of its optimizer step."""
    dropout_scale: Array | float = 1.0
    """What annealing has left of each dropout rate."""
    loss_weights: Mapping[str, Mapping[str, Array]] | None = None
    """In a training step, the built-in auxiliary losses' weights as arrays, by layer and name."""
    gradient_limit: float = _static(0.0)
    """The longest gradient that a token passes from one layer to the one before. 0 is any."""
    probe: bool = _static(False)
    """Whether stacks report the size of each layer's output."""
    trace: Literal["routing", "attention", "saliency", "choices"] | None = _static(None)
    """What layers add to `Stats.traces`. A call with a state asks only for the routers' choices."""
    kernels: "Kernels | None" = dataclasses.field(default=None, metadata={"static": True})
    """The model's choices among the built-in kernels."""
    tokens: Array | None = None
    """[B, L]: the input ids."""
    tasks: Array | None = None
    """[B, L]: which task or target language each token serves."""
    slots: Array | None = None
    """[B, L]: inside a layer that skips tokens, where each one stands in the whole row."""
    sources: Array | None = None
    """[B, P]: in training on a blend, 1 for the source of each row."""
    image_shape: tuple[int, ...] | None = _static(None)
    """The shape of the image that a document flattens. A first side of -1 is any."""
    coordinates: Array | None = None
    """[B, L, R]: each token's place on the R axes of that image."""
    memory: Array | None = None
    """[B, S, D]: the encoder's output."""
    memory_segments: Array | None = None
    """[B, S]: the document that each memory vector belongs to, in rising order. 0 is padding."""

    @property
    def valid(self) -> Array:
        """[B, L]: true for real tokens."""
        return self.segments > 0

    def replace(self, **fields: Any) -> "Context":
        return dataclasses.replace(self, **fields)

    def scope(self, name: str) -> "Context":
        """This context with a key of its own for the part called `name`."""
        return self if self.key is None else self.replace(key=self.random_key(name))

    def random_key(self, purpose: str) -> Array:
        assert self.key is not None, "only a context with a key can draw random numbers"
        return fold_name(self.key, purpose)

    def dropout(self, x: Array, rate: float, purpose: str = "dropout") -> Array:
        if not (self.train and rate):
            return x
        kept = 1 - rate * self.dropout_scale
        keep = jax.random.bernoulli(self.random_key(purpose), kept, x.shape)
        return jnp.where(keep, x / kept, 0).astype(x.dtype)


def fold_name(key: Array, name: str) -> Array:
    """Keys follow names, not call order, so adding a layer leaves the others' draws alone."""
    return jax.random.fold_in(key, name_number(name))


def name_number(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))
