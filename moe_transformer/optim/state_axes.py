"""The rule by which an optimizer's state is sharded, whatever its shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from moe_transformer.core.sharding import Axes


def state_axes(
    tree_path: Sequence[Any],
    shape: Sequence[int],
    weights: Mapping[str, Any],
    axes: Mapping[str, Axes],
) -> Axes:
    """Returns the logical axes of an array that is kept under the path of one of `weights`.

    Each of its axes is taken for the next axis of that weight which has the same size. So a moment
    is sharded as its weight is, and a factor or a preconditioner by the axes that it has kept.
    """
    names = (getattr(key, "key", None) for key in tree_path)
    path = next((name for name in names if name in weights), None)
    left = list(zip(weights[path].shape, axes[path], strict=True)) if path else []
    matched: list[str | None] = []
    for size in shape:
        place = next((i for i, (weight_size, _) in enumerate(left) if weight_size == size), None)
        matched.append(None if place is None else left[place][1])
        left = left if place is None else left[place + 1 :]
    return tuple(matched)
