"""What a residual rule, an optimizer or an objective promises of a training step."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from moe_transformer.core.sharding import mesh_text
from moe_transformer.experiments.checker.failures import Broken, differs
from moe_transformer.experiments.checker.mesh import MESHES, axes_to_spare
from moe_transformer.experiments.checker.steps import Steps, Values
from moe_transformer.runs.checkpoint_writer import CheckpointWriter
from moe_transformer.training.stored_state import Saver, starting_state

Outcome = Callable[[Steps], Values]
_STEPS = 3


def updates(steps: Steps) -> Values:
    return steps.changes(steps.updated(steps.first_state, range(_STEPS)))


def stacking_blind(outcome: Outcome, steps: Steps) -> None:
    apart = steps.but({"model.scan_repeats": 10**6})
    _require_same(outcome(apart), outcome(steps), "when repeated layers were stacked")


def mesh_blind(outcome: Outcome, steps: Steps) -> str:
    alone, texts = outcome(steps), []
    for names in MESHES:
        spread = steps.but({}, names[: axes_to_spare()])
        texts.append(text := mesh_text(spread.trainer.mesh.shape))
        _require_same(alone, outcome(spread), f"on the mesh {text}")
    return f"on {' and '.join(texts)}"


def remat_blind(steps: Steps) -> None:
    again = steps.but({"model.remat": "full"})
    _require_same(steps.gradients(), again.gradients(), "under model.remat=full")


def padding_blind(steps: Steps) -> None:
    clean, length = steps.gradients(), steps.config.train.seq_len
    _require_same(clean, steps.gradients(garbage=True), "when the padding's content did")
    longer = steps.but({"train.seq_len": length + 8})
    _require_same(clean, longer.gradients(), f"when rows of {length} were padded to {length + 8}")


def accumulation_blind(steps: Steps) -> None:
    in_parts = steps.but({"train.accumulate": 2})
    _require_same(steps.gradients(), in_parts.gradients(), "under train.accumulate=2")


def resumes(steps: Steps) -> None:
    """Through a real checkpoint, into an optimizer that is made anew."""
    stop, resumed = _STEPS - 1, steps.but({})
    # A save that was interrupted may still be writing, which must not hide the interruption.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        with CheckpointWriter(folder := Path(name), keep=1) as writer:
            state = steps.updated(steps.first_state, range(stop))
            Saver(steps.trainer, folder, 0).save(writer, stop, state, best=None)
        state = starting_state(resumed.trainer, folder)[1]
    found = steps.changes(resumed.updated(state, range(stop, _STEPS)))
    _require_same(updates(steps), found, f"when it was resumed after step {stop}")


def _require_same(expected: Values, found: Values, when: str) -> None:
    # A gradient that is zero by the maths is all rounding, so it is judged on the others' scale.
    small = 0.01 * max(np.abs(a).max(initial=0) for a in expected.values() if a.ndim)
    for name, array in expected.items():
        if not np.isfinite(array).all():
            raise Broken(f"{name} is not finite", crashed=True)
        if differs(array, found[name], small).any():
            raise Broken(f"{name} changed {when}")
