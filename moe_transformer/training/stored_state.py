"""A training state as a checkpoint's items, which have an array for each layer, and back."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from moe_transformer.core.allocator import release_freed_memory
from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import Arrays
from moe_transformer.distributed import cluster
from moe_transformer.models.layer_paths import unstack_layout
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.runs.checkpoints import (
    TRAINED,
    CheckpointWriter,
    DamagedCheckpoint,
    base_step,
    has_item,
    restore,
    saved_steps,
    stored_form,
)
from moe_transformer.runs.recovery import newest_readable, set_aside_after
from moe_transformer.training.step import TrainState
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)


class Saver:
    """Under LoRA, the frozen weights stay in the one checkpoint that has them, which is kept."""

    def __init__(self, trainer: Trainer, run_dir: Path, step: int) -> None:
        self._trainer = trainer
        self._base: int | None = None
        self._omitted = (
            set(stored_layout(trainer).frozen) if trainer.config[LoRAConfig].rank else set()
        )
        if self._omitted and step in saved_steps(run_dir):
            self._base = base_step(run_dir, step)
            if self._base != step:  # What has trained since is no longer as it is there.
                self._omitted -= stored_form(run_dir, step, TRAINED).keys()
            self._omitted &= stored_form(run_dir, self._base, "weights").keys()

    def save(
        self, writer: CheckpointWriter, step: int, state: TrainState, best: int | None
    ) -> TrainState:
        """It consumes `state` and gives it back, so that no array is held twice."""
        paths, omitted = self._trainer.paths, self._omitted if self._base is not None else set()
        resting = {p: a for p, a in state.frozen.items() if omitted >= {*paths.repeats.get(p, [p])}}
        state = paths.unstack(
            state._replace(frozen={p: a for p, a in state.frozen.items() if p not in resting})
        )
        items = {TRAINED if resting else "weights": state.weights, "optimizer": state.optimizer}
        self._base = step if self._base is None and self._omitted else self._base
        writer.save(
            step, items | {"average": state.ema and state.weights | state.ema}, best, self._base
        )
        state = paths.stack(state)
        return state._replace(frozen=state.frozen | resting)


def narrow_paths(config: Experiment, run_dir: Path) -> set[str]:
    """Under LoRA, those of the matrices that are stored in bfloat16, and stay so if frozen."""
    steps = saved_steps(run_dir) if config[LoRAConfig].rank else []
    for step in reversed([step for step in steps if has_item(run_dir, step, "weights")]):
        with contextlib.suppress(DamagedCheckpoint):  # Reading it will say so.
            forms = stored_form(run_dir, step, "weights")
            return {path for path, form in forms.items() if form.dtype == jnp.bfloat16}
    return set()


def stored_layout(trainer: Trainer) -> TrainState:
    return trainer.paths.unstack(trainer.layout, unstack_layout)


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
    weights: Arrays = restore(run_dir, step, "weights", layout.weights)
    if absent := [path for path, array in weights.items() if _is_absent(array)]:
        weights |= trainer.initial(absent)
    release_freed_memory()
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
