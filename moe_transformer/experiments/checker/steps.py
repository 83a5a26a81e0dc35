"""The thing under test, if it is part of a training step: a small model's gradients and updates."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import name_number
from moe_transformer.core.parameters import Arrays, demands
from moe_transformer.data import Tokenizer
from moe_transformer.experiments.checker.compiling import quick_jit
from moe_transformer.models import Batch
from moe_transformer.models.model import resolve
from moe_transformer.training.step import Hyper, TrainState
from moe_transformer.training.trainer import Trainer

SMALL_MODEL = {
    "model": {"layers": "(global,moe)*2", "hidden_size": 16, "scan_repeats": 2},
    "attention": {"num_heads": 2},
    # These losses are of one micro-batch by their nature.
    "moe": {"num_experts": 4, "hidden_sizes": 16, "losses": {"balance": 0, "z": 0}},
    "train": {"batch_size": 8, "seq_len": 16},
}
Values = dict[str, np.ndarray]
"""By what a report calls each. An array of stacked layers is taken apart."""


class Steps:
    """With other `settings` or mesh `axes`, it has the same weights, batch and noise."""

    def __init__(self, config: Experiment, tokenizer: Tokenizer, axes: tuple[str, ...] = ()):
        self.config, self._tokenizer = config, tokenizer
        mesh = sharding.make_mesh("data=1", jax.local_devices()[:1])
        self.trainer = Trainer(resolve(config), tokenizer.vocab_size, mesh, will_run=True)
        if axes:
            sizes = sharding.fitting(dict.fromkeys(axes, 2), demands(self.trainer.abstract_model))
            mesh = sharding.make_mesh(sharding.mesh_text(sizes), jax.local_devices())
            self.trainer = Trainer(resolve(config), tokenizer.vocab_size, mesh, will_run=True)
        self.trainer.pure.objective.require_fit(tokenizer, self.trainer.tasks)
        self._gradients = quick_jit(lambda _, *inputs: self.trainer.pure.gradients(*inputs))
        self._update = quick_jit(self._updated)

    def but(self, settings: Mapping[str, Any], axes: tuple[str, ...] = ()) -> "Steps":
        return Steps(self.config.override(settings), self._tokenizer, axes)

    @functools.cached_property
    def first_state(self) -> TrainState:
        """With noise on the initial weights, so that a zero hides nothing."""
        weights = self.trainer.init().weights
        noise = self._noise(seed=0, std=0.1)
        noisy = {path: (weights[path] + a).astype(weights[path].dtype) for path, a in noise.items()}
        return self.trainer.start_from(weights | noisy)

    def batch(self, *, garbage: bool = False) -> Batch:
        """Two documents in each row, of other lengths in each, and then padding."""
        rng, (rows, length) = np.random.default_rng(0), self._shape
        ends_Bx2 = np.sort([1 + rng.choice(12, 2, replace=False) for _ in range(rows)])
        slots_L, first_Bx1, last_Bx1 = np.arange(length), *np.split(ends_Bx2, 2, 1)
        is_real_BxL, is_second_BxL = slots_L < last_Bx1, slots_L >= first_Bx1
        ids = rng.integers(self._tokenizer.vocab_size, size=(length, 2, rows)).transpose(1, 2, 0)
        ids = (ids * (garbage | is_real_BxL)).astype(np.int32)
        batch: Any = {
            "tokens": ids[0],
            "targets": ids[1],
            "positions": ((slots_L - first_Bx1 * is_second_BxL) * is_real_BxL).astype(np.int32),
            "segments": ((1 + is_second_BxL) * is_real_BxL).astype(np.int32),
            "weights": is_real_BxL.astype(np.float32),
        }
        return self.trainer.pure.objective.with_fields(batch)

    def gradients(self, *, garbage: bool = False) -> Values:
        """Those of the batch, and its losses."""
        batch = self.trainer.shard_batch(self.batch(garbage=garbage))
        inputs = self.first_state, batch, self.trainer.hyper(0)
        with jax.set_mesh(self.trainer.mesh):
            grads, _, stats = self._gradients(None, *inputs)
        losses = {f"the loss {name}": np.asarray(loss) for name, loss in stats.losses.items()}
        losses["the loss"] = np.asarray(stats.means["loss"])
        return losses | self._named("the gradient of", grads)

    def updated(self, state: TrainState, steps: range) -> TrainState:
        """By random gradients. Adam would turn the rounding of real ones into whole steps."""
        for done in steps:
            inputs = state, self._noise(1 + done, std=0.01), self.trainer.hyper(done)
            with jax.set_mesh(self.trainer.mesh):
                state = self._update(None, *inputs)
        return state

    def changes(self, state: TrainState) -> Values:
        """How far each parameter has moved from the first state."""
        moved = jax.tree.map(np.subtract, *jax.device_get((state.params, self.first_state.params)))
        return self._named("the update of", moved)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.config.train.batch_size, self.config.train.seq_len

    def _updated(self, _: None, state: TrainState, grads: Arrays, hyper: Hyper) -> TrainState:
        # A schedule's first rates are so low that rounding the weights would hide the update.
        rest = optax.tree.norm(grads), jax.numpy.float32(0.1), hyper.factors, hyper.key
        params, optimizer = self.trainer.pure.updater(state.params, grads, state.optimizer, *rest)
        return state._replace(params=params, optimizer=optimizer)

    def _noise(self, seed: int, std: float) -> Arrays:
        """For each trainable parameter, by its layer's path."""
        paths, layout = self.trainer.paths, self.trainer.layout.params
        each = {
            path: std
            * np.random.default_rng([seed, int(name_number(path))]).normal(size=like.shape)
            for path, like in paths.shapes(layout).items()
        }
        return jax.tree.map(
            lambda a, like: jax.device_put(a.astype(np.float32), like.sharding),
            paths.stack(each, np.stack),
            layout,
        )

    def _named(self, kind: str, arrays: Arrays) -> Values:
        by_layer = self.trainer.paths.unstack(
            jax.tree.map(lambda a: np.asarray(a, np.float32), arrays), list
        )
        return {f"{kind} {path}": array for path, array in by_layer.items()}
