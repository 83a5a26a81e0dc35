"""What a problem gives a model."""

from typing import Any, TypedDict

from moe_transformer.core.tasks import Task


class Batch(TypedDict, total=False):
    """Arrays `[B, L]`, of NumPy or JAX. docs/data.md says which tasks have which."""

    tokens: Any
    targets: Any
    weights: Any
    """1 for each target that counts in the loss."""
    positions: Any
    segments: Any
    inputs: Any
    """What an encoder reads: `[B, S]` ids, or an image for each row."""
    input_positions: Any
    input_segments: Any
    sources: Any
    """In a blend, `[B, P]`: 1 for the source of each row."""
    log_probs: Any
    """Of samples: each target's, as it was drawn."""
    routes: Any
    """Of samples: by layer, `[B, L, K]`, the experts that each token went to."""
    task: Task
    """Where a model has several."""
