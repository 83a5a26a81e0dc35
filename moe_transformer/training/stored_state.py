"""A training state as a checkpoint's items, which have an array for each layer, and back."""

import contextlib
import functools
import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from moe_transformer.core.config import Experiment
from moe_transformer.distributed import cluster
from moe_transformer.models.by_layer import Keys, by_keys
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.runs.checkpoint_writer import CheckpointWriter, LayerOf
from moe_transformer.runs.checkpoints import (
    BATCHES,
    TRAINED,
    DamagedCheckpoint,
    Stored,
    base_step,
    has_item,
    require_forms,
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
        self._paths = trainer.paths
        self._base: int | None = None
        self._omitted: set[str] = set()
        if trainer.config[LoRAConfig].rank:
            self._omitted = set(trainer.paths.shapes(trainer.layout.frozen))
        if self._omitted and step in saved_steps(run_dir):
            self._base = base_step(run_dir, step)
            if self._base != step:  # What has trained since is no longer as it is there.
                self._omitted -= stored_form(run_dir, step, TRAINED).keys()
            self._omitted &= stored_form(run_dir, self._base, "weights").keys()

    def save(
        self,
        writer: CheckpointWriter,
        step: int,
        state: TrainState,
        best: int | None,
        batches: Any = None,
    ) -> None:
        """`batches` is what a source that reads the model needs for resuming."""
        state = self._paths.unstack(state, lambda a: [LayerOf(a, i) for i in range(len(a))])
        omitted = set() if self._base is None else self._omitted
        weights = {path: array for path, array in state.weights.items() if path not in omitted}
        items = {
            TRAINED if omitted else "weights": weights,
            "optimizer": step and state.optimizer,
            "average": step and state.ema and weights | state.ema,
            BATCHES: unflatten_dict({k: np.asarray(a) for k, a in by_keys(batches).items()}),
        }
        if self._base is None and self._omitted:
            self._base = step
        writer.save(step, items, best, self._base)


def read_batches(run_dir: Path, step: int) -> dict[str, Any]:
    if not has_item(run_dir, step, BATCHES):
        return {}
    stored = Stored(run_dir, step, BATCHES)
    return unflatten_dict({keys: stored.read(keys) for keys in stored.forms})


def bfloat16_paths(config: Experiment, run_dir: Path) -> set[str]:
    """Under LoRA, returns the matrices that are stored in bfloat16, and stay so if frozen."""
    steps = saved_steps(run_dir) if config[LoRAConfig].rank else []
    for step in reversed([step for step in steps if has_item(run_dir, step, "weights")]):
        with contextlib.suppress(DamagedCheckpoint):  # Reading it will say so.
            forms = stored_form(run_dir, step, "weights")
            return {path for path, form in forms.items() if form.dtype == jnp.bfloat16}
    return set()


def starting_state(trainer: Trainer, run_dir: Path) -> tuple[int, TrainState]:
    """Returns that of the newest checkpoint that can be read, or else a new one, after its step."""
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
    """What the checkpoint lacks starts afresh: an adapter, an EMA, or a thawed weight's moments."""
    paths, by_layer = trainer.paths, trainer.paths.shapes(trainer.layout)
    stored, initial_values = Stored(run_dir, step, "weights"), trainer.initial_values()
    require_forms(stored.forms, by_layer.weights, (), stored.name)

    def read(shapes: dict[Keys, Any]) -> dict[Keys, Any]:
        absent = {keys: like for keys, like in shapes.items() if keys not in stored.forms}
        return stored.restore(shapes) | initial_values(absent)

    weights = paths.fill(trainer.layout.weights, read)
    items = {"optimizer": Stored(run_dir, step, "optimizer")} if step else {}
    if step and by_layer.ema and has_item(run_dir, step, "average"):
        items["ema"] = Stored(run_dir, step, "average")
    for field, item in items.items():
        require_forms(item.forms, getattr(by_layer, field), by_layer.weights, item.name)
    is_whole = all(
        by_keys(getattr(by_layer, field)).keys()
        <= (items[field].forms.keys() if field in items else set())
        for field in ("optimizer", "ema")
    )
    if is_whole:
        state = TrainState(
            *trainer.pure.divided(weights), trainer.layout.optimizer, trainer.layout.ema
        )
    else:
        state = trainer.start_from(weights)
    filled = {
        field: paths.fill(getattr(state, field), item.restore) for field, item in items.items()
    }
    return state._replace(**filled)
