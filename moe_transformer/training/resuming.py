"""The state from which a call of `train` goes on."""

import functools
import logging
from pathlib import Path

from moe_transformer.distributed import cluster
from moe_transformer.runs.checkpoints import has_item, restore, saved_steps
from moe_transformer.runs.recovery import newest_readable, set_aside_after
from moe_transformer.training.step import Trainer, TrainState

_log = logging.getLogger(__name__)


def starting_state(trainer: Trainer, run_dir: Path) -> tuple[int, TrainState]:
    """That of the newest checkpoint that is whole, or else a new one. With its step."""
    newest = max(saved_steps(run_dir), default=None)
    cluster.require_same({"the newest checkpoint": newest})
    if newest is None:
        return 0, trainer.init()
    step, state = newest_readable(
        run_dir, newest, functools.partial(_stored_state, trainer, run_dir)
    )
    if step < newest:
        set_aside_after(run_dir, step)
    if step:
        _log.info("resuming %s from step %d", run_dir, step)
    else:
        _log.info("starting from the weights in %s", run_dir)
    return step, state


def _stored_state(trainer: Trainer, run_dir: Path, step: int) -> TrainState:
    """A moving average that the checkpoint lacks starts at its weights."""
    layout = trainer.layout
    weights = restore(run_dir, step, "weights", layout.weights)
    if not step:
        return trainer.start_from(weights)
    optimizer = restore(run_dir, step, "optimizer", layout.optimizer)
    if layout.average and has_item(run_dir, step, "average"):
        return TrainState(weights, optimizer, restore(run_dir, step, "average", layout.average))
    return TrainState(weights, optimizer, trainer.fresh_average(weights))
