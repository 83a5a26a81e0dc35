"""A training state as a checkpoint's items, which have an array for each layer, and back."""

import functools
import logging
from pathlib import Path
from typing import Any

import jax

from moe_transformer.distributed import cluster
from moe_transformer.models.layer_paths import unstack_layout
from moe_transformer.parameters import Arrays
from moe_transformer.runs.checkpoints import (
    ADD_ON,
    CheckpointWriter,
    has_item,
    restore,
    saved_steps,
)
from moe_transformer.runs.recovery import newest_readable, set_aside_after
from moe_transformer.training.step import TrainState
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)


def save(
    trainer: Trainer, writer: CheckpointWriter, step: int, state: TrainState, best: int | None
) -> TrainState:
    """It consumes `state` and gives it back, so that no array is held twice."""
    state = trainer.paths.unstack(state)
    items = {"weights": state.weights, "optimizer": state.optimizer}
    writer.save(step, items | {"average": state.ema and state.weights | state.ema}, best)
    return trainer.paths.stack(state)


def stored_layout(trainer: Trainer) -> TrainState:
    return trainer.paths.unstack(trainer.layout, unstack_layout)


def gained(layout: TrainState, step: int) -> list[str]:
    """The paths that the checkpoint of this step need not have."""
    return [] if step else [*filter(ADD_ON.search, layout.weights)]


def starting_state(trainer: Trainer, run_dir: Path) -> tuple[int, TrainState]:
    """That of the newest checkpoint that can be read, or else a new one. With its step."""
    newest = max(saved_steps(run_dir), default=None)
    cluster.require_same({"the newest checkpoint": newest})
    if newest is None:
        return 0, trainer.init()
    step, state = newest_readable(run_dir, newest, functools.partial(_read, trainer, run_dir))
    if step < newest:
        set_aside_after(run_dir, step)
    if step:
        _log.info("resuming %s from step %d", run_dir, step)
    else:
        _log.info("starting from the weights in %s", run_dir)
    return step, state


def _read(trainer: Trainer, run_dir: Path, step: int) -> TrainState:
    """What the checkpoint lacks starts afresh: an EMA, or the moments of a thawed parameter."""
    layout, paths = stored_layout(trainer), trainer.paths
    weights: Arrays = restore(run_dir, step, "weights", layout.weights, gained(layout, step))
    if absent := [path for path, array in weights.items() if _is_absent(array)]:
        weights |= trainer.initial(absent)
    weights = paths.stack(weights)
    if not step:
        return trainer.start_from(weights)
    optimizer = restore(run_dir, step, "optimizer", layout.optimizer, optional=layout.weights)
    ema: Any = layout.ema
    if ema and has_item(run_dir, step, "average"):
        ema = restore(run_dir, step, "average", ema, optional=layout.weights)
    if not any(map(_is_absent, jax.tree.leaves(found := (optimizer, ema)))):
        return TrainState(*trainer.divided(weights), *paths.stack(found))
    state = trainer.start_from(weights)
    fresh = paths.unstack((state.optimizer, state.ema))
    found = jax.tree.map(lambda old, new: new if _is_absent(old) else old, found, fresh)
    return TrainState(*state[:3], *paths.stack(found))


def _is_absent(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
