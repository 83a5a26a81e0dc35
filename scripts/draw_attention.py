"""Draws docs/attention.png: where each layer's output depends on its input, by its Jacobian."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.figure import Figure

from moe_transformer import Experiment
from moe_transformer.layers import Context
from moe_transformer.models import Stack

LENGTH, WIDTH = 48, 8
LOCAL_2D = "local_2d[block_height=2,block_width=4,flange_height=1,flange_width=1,image_width=12]"
PANELS = [  # Title, layer, and whether the stack is causal.
    ("global", "global", True),
    ("local, pseudolocal", "local[window=8]", True),
    ("local[band=block]", "local[window=8,band=block]", True),
    ("local[band=block], unmasked", "local[window=8,band=block,flange=3]", False),
    ("glocal", "glocal[window=8,num_heads=2]", True),
    ("local_2d, in block order", LOCAL_2D, True),
    ("local_2d, unmasked", LOCAL_2D, False),
    ("compressed", "compressed[factor=6]", True),
    ("compressed[reduction=mean]", "compressed[factor=6,reduction=mean]", True),
    ("lsh", "lsh[num_buckets=4]", True),
    ("lsh[capacity=4]", "lsh[num_buckets=4,capacity=4]", True),
    ("lsh[capacity=8,keep=earliest]", "lsh[num_buckets=4,capacity=8,keep=earliest]", True),
    ("expert_attention[k=1]", "expert_attention[num_experts=4,k=1]", True),
    ("grouped", "grouped", True),
    ("cross, two packed documents", "cross", True),
]


def pattern(kind: str, causal: bool) -> np.ndarray:
    """[query, key]: the size of the derivative. For `cross` the keys are the memory."""
    stack = Stack(Experiment({"attention.num_heads": 1}), WIDTH, nnx.Rngs(0), kind)
    layer = getattr(stack, stack.blocks[0][0])
    x = 0.7 * jax.random.normal(jax.random.key(1), (1, LENGTH, WIDTH))
    positions = jnp.arange(LENGTH)[None]

    def run(a: jax.Array) -> jax.Array:
        context = Context(positions=positions, segments=jnp.ones_like(positions), causal=causal)
        if kind != "cross":
            return layer(a, context)[0][0]
        memory: Any = {"memory": a, "memory_segments": 1 + (positions >= 16)}
        return layer(x, context.replace(segments=1 + (positions >= 28), **memory))[0][0]

    return np.abs(jax.jit(jax.jacrev(run))(x)).sum((1, 2, 4))


def main() -> None:
    figure = Figure(figsize=(12, 7.8), layout="constrained")
    for axes, (title, kind, causal) in zip(figure.subplots(3, 5).flat, PANELS, strict=True):
        sizes = pattern(kind, causal)
        axes.imshow(np.ma.log(sizes), cmap="viridis_r", vmin=-4, vmax=2)
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=10)
    figure.supxlabel("Input position")
    figure.supylabel("Output position")
    figure.savefig(Path(__file__).parent.parent / "docs" / "attention.png", dpi=75)


if __name__ == "__main__":
    main()
