"""Compares all that two forward and backward passes produce."""

from typing import Any

import numpy as np

from moe_transformer.experiments.checker.documents import Inputs
from moe_transformer.experiments.checker.failures import Broken, differs
from moe_transformer.experiments.checker.subject import Pass


def require_same_pass(a: Pass, b: Pass, first: Inputs, second: Inputs, when: str) -> None:
    real_a, real_b = first.segments > 0, second.segments > 0
    if (changed_T := differs(a.y[real_a], b.y[real_b]).any(-1)).any():
        raise Broken(f"position {first.positions[real_a][changed_T].min()} changed {when}")
    if not (np.isfinite(a.y).all() and np.isfinite(b.y).all()):
        raise Broken("an output at padding is not finite, which spoils the next layer's gradient")

    # A gradient that is zero by the maths is all rounding, so it is judged on the others' scale.
    small = 0.01 * max((np.abs(g).max(initial=0) for g in a.grads.values()), default=0)
    groups: list[tuple[str, Any, Any, float]] = [
        ("the loss", a.stats.losses, b.stats.losses, 1e-3),
        ("the statistic", a.stats.means, b.stats.means, 1e-3),
        ("the count", a.stats.counts, b.stats.counts, 0),
        ("the variable", a.buffers, b.buffers, 1e-3),
        ("the gradient of", {"x": a.x_grad[real_a]}, {"x": b.x_grad[real_b]}, 0),
        ("the gradient of", a.grads, b.grads, small),
    ]
    for kind, ours, theirs, floor in groups:
        for name in ours:
            if not np.isfinite(ours[name]).all():
                raise Broken(f"{kind} {name} is not finite", crashed=True)
            if differs(ours[name], theirs[name], floor).any():
                raise Broken(f"{kind} {name} changed {when}")
