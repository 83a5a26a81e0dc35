"""Every parameter array that can affect the loss gets a finite, non-zero gradient."""

import numpy as np

from moe_transformer.experiments.checker.building import random_weights
from moe_transformer.experiments.checker.documents import Inputs
from moe_transformer.experiments.checker.failures import Broken, case, differs
from moe_transformer.experiments.checker.subject import Mode, Pass, Subject


def alive(subject: Subject) -> str | None:
    documents = subject.documents()
    inputs = documents.lay_out(documents.ragged())
    mode = subject.training
    with case(str(mode)):
        dead = _without_gradient(subject, mode, inputs)
        others = random_weights(subject.module, seed=1) if dead else {}
        before = subject.gradients(mode, inputs)
        for path in dead:
            after = subject.gradients(mode, inputs, subject.weights | {path: others[path]})
            if _loss_changed(before, after, inputs):
                raise Broken(f"{path} affects the loss and gets no gradient")

    mode = mode._replace(dtype="bfloat16")
    with case(str(mode)):
        largest = max((np.abs(g).max(initial=0) for g in before.grads.values()), default=0)
        for path in _without_gradient(subject, mode, inputs):
            # In float32, a gradient that is zero by the maths may be rounding and not quite zero.
            if np.abs(before.grads[path]).max(initial=0) > 1e-6 * largest:
                raise Broken(f"{path} gets no gradient")
    return f"no effect on the loss: {', '.join(dead)}" if dead else None


def _loss_changed(before: Pass, after: Pass, inputs: Inputs) -> bool:
    """Term by term: an auxiliary loss may be smaller than the rounding of the sum."""
    real_BxL = inputs.segments > 0
    a, b = ([one.y[real_BxL], *one.stats.losses.values()] for one in (before, after))
    return any(differs(np.asarray(x), np.asarray(y), 1e-3).any() for x, y in zip(a, b, strict=True))


def _without_gradient(subject: Subject, mode: Mode, inputs: Inputs) -> list[str]:
    result = subject.gradients(mode, inputs)
    for path, grad in (result.grads | {"x": result.x_grad}).items():
        if not np.isfinite(grad).all():
            raise Broken(f"the gradient of {path} is not finite", crashed=True)
    return [path for path, grad in result.grads.items() if not grad.any()]
