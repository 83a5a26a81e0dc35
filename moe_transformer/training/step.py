"""The training state, and the one jitted step that advances it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer import cluster, sharding
from moe_transformer.config import Experiment
from moe_transformer.context import fold_name
from moe_transformer.data.rows import Rows
from moe_transformer.layers import Stats
from moe_transformer.models import Batch, Model, abstract_model, build_model, model_size
from moe_transformer.models.model import choose_kernels
from moe_transformer.parameters import Arrays, arrays, demands, is_diet, layout, with_arrays
from moe_transformer.registry import register
from moe_transformer.tasks import Task
from moe_transformer.training.diet import round_at_random
from moe_transformer.training.folding import Folding, move_in, move_out, stacked_layout
from moe_transformer.training.losses import token_losses
from moe_transformer.training.optimizers import build_optimizer
from moe_transformer.training.settings import TrainConfig


class TrainState(NamedTuple):
    weights: dict[str, Any]
    """By path: the parameters, and any variables that layers update without a gradient."""
    optimizer: Any


class FoldedState(TrainState):
    """As a step takes and gives it: see `Folding`."""


class Trainer:
    """Everything about training that is arithmetic. Making one checks the config and the mesh."""

    def __init__(
        self, config: Experiment, vocab_size: int, mesh: Mesh, tasks: Sequence[Task] = ()
    ) -> None:
        self.config, self.vocab_size, self.mesh = config, vocab_size, mesh
        self.train = train = config[TrainConfig]
        rows = train.batch_size // train.accumulate
        what = f"a micro-batch of train.batch_size / train.accumulate = {rows} sequences"
        self._model = abstract_model(config, vocab_size, tasks)
        self.tasks = self._model.tasks
        length = sharding.Demand(f"train.seq_len={train.seq_len}", train.seq_len, "length")
        sharding.require_fit(
            mesh, [sharding.Demand(what, rows, "batch"), length, *demands(self._model)]
        )
        self._folding = Folding(self._model)
        self._trained = set(arrays(self._model, nnx.Param))
        self._schedule = register.schedule[train.schedule](config)
        self._diet = diet = set(arrays(self._model, is_diet))
        self._optimizer = build_optimizer(config, self._schedule, self._folding.per_repeat, diet)
        self.layout = self._state_layout()
        self.folded_layout = FoldedState(*self._folding.fold(self.layout, stacked_layout))
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.folded_layout)
        self._batch_shape = train.accumulate, rows
        batch_spec = sharding.spec((None, "batch"), self._batch_shape, mesh)
        self._batch_sharding = NamedSharding(mesh, batch_spec)
        self.jitted_step = jax.jit(
            self._step,
            in_shardings=(self._shardings, self._batch_sharding, None),
            out_shardings=(self._shardings, NamedSharding(mesh, PartitionSpec())),
            donate_argnums=0,
        )

    def choose_kernels(self) -> list[str]:
        """Tries the kernels on this machine's devices, before the first step. Names those used."""
        return choose_kernels(self._model, self.config.model.dtype)

    def size(self) -> dict[str, int]:
        return model_size(self._model, self.train.seq_len)

    def init(self) -> FoldedState:
        """The state before the first step, created already sharded."""
        with jax.set_mesh(self.mesh):
            key = self._key("init")
            weights = arrays(build_model(self.config, self.vocab_size, key, self.tasks))
        places = {path: leaf.sharding for path, leaf in self.layout.weights.items()}
        weights = self._folding.fold(jax.device_put(weights, places), move_in)

        def start(weights: Arrays) -> FoldedState:
            params = self.params(self._folding.unfold(weights, jnp.unstack))
            return FoldedState(weights, self._folding.fold(self._optimizer.init(params), jnp.stack))

        return jax.jit(start, out_shardings=self._shardings, donate_argnums=0)(weights)

    def step(self, state: TrainState, batch: Batch, done: int) -> tuple[FoldedState, Stats]:
        """The step after `done` others. It consumes `state`. `batch` has the `local_rows`."""
        if not isinstance(state, FoldedState):
            state = FoldedState(*self._folding.fold(state, move_in))
        batches = self.spread(batch)
        with jax.set_mesh(self.mesh):
            return self.jitted_step(state, batches, done)

    def unfolded(self, state: TrainState) -> TrainState:
        """With an array for each path, as a checkpoint and `model` need. It consumes `state`."""
        is_folded = isinstance(state, FoldedState)
        return TrainState(*self._folding.unfold(state, move_out)) if is_folded else state

    @functools.cached_property
    def local_rows(self) -> list[range]:
        """The rows of a step's batch that this process's devices hold, in order."""
        held_AxB = np.zeros(self._batch_shape, bool)
        for index in self._batch_sharding.addressable_devices_indices_map(
            self._batch_shape
        ).values():
            held_AxB[index] = True
        edges = np.flatnonzero(np.diff(held_AxB.ravel(), prepend=False, append=False))
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def spread(self, batch: Batch) -> Batch:
        """The whole step's stacked micro-batches, of which each process gives its own rows."""
        if cluster.size() == 1:
            return self.split(batch)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(
                self._batch_sharding, a, (*self._batch_shape, *a.shape[2:])
            ),
            self.split(batch),
        )

    def abstract_batch(self, task: Task) -> Batch:
        """The shapes of a step's stacked micro-batches."""
        row = Rows(self.config, task, 0, self.train.seq_len).collate([[]])
        shapes = {k: ((*self._batch_shape, *a.shape[1:]), a.dtype) for k, a in row.items()}
        return {"task": task} | {k: jax.ShapeDtypeStruct(*shape) for k, shape in shapes.items()}

    def split(self, batch: Batch) -> Batch:
        return jax.tree.map(lambda a: a.reshape(self.train.accumulate, -1, *a.shape[1:]), batch)

    def model(self, weights: Arrays) -> Model:
        return with_arrays(self._model, weights)

    def gradients(
        self, weights: Arrays, batches: Batch, key: Array
    ) -> tuple[Arrays, Arrays, Stats]:
        """The gradient over stacked micro-batches, the variables without one, and statistics.

        All are folded. A micro-batch counts by its share of the real targets, in its auxiliary
        losses too.
        """
        params = self.params(weights)
        buffers = {path: array for path, array in weights.items() if path not in params}
        total = jnp.maximum(batches["weights"].sum(), 1)
        gradient = functools.partial(jax.grad(self._objective, has_aux=True), params, total)

        def accumulate(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[Any, Stats]:
            grads, (buffers, stats) = gradient(carry[1], *inputs)
            return (jax.tree.map(jnp.add, carry[0], grads), buffers), stats

        keys = jax.random.split(key, self.train.accumulate)
        batches = {**batches, "ends_step": jnp.arange(len(keys)) == len(keys) - 1}
        # A sum in bfloat16 would lose the later micro-batches.
        start = optax.tree.zeros_like(params, jnp.float32 if len(keys) > 1 else None), buffers
        (grads, buffers), stats = jax.lax.scan(accumulate, start, (batches, keys))
        return grads, buffers, jax.tree.map(lambda a: a.sum(0), stats)

    def _objective(
        self, params: Arrays, total: Array, buffers: Arrays, batch: Batch, key: Array
    ) -> tuple[Array, tuple[Arrays, Stats]]:
        model = with_arrays(self._folding.model, params | buffers)
        x_BxLxD, _, stats = model(batch, key=key)
        nats_BxL, terms = token_losses(
            model.logits(x_BxLxD, batch.get("task")),
            batch["targets"],
            label_smoothing=self.train.label_smoothing,
            z_loss=self.train.z_loss,
        )
        shares_BxL = batch["weights"] / total
        loss = (shares_BxL * nats_BxL).sum()
        losses, means = jax.tree.map(lambda a: a * shares_BxL.sum(), (stats.losses, stats.means))
        losses |= {name: (shares_BxL * term_BxL).sum() for name, term_BxL in terms.items()}
        objective = loss + sum(losses.values())
        stats = Stats(losses, means | {"loss": loss}, stats.counts)
        return objective, (arrays(model, nnx.Not(nnx.Param)), stats)

    def _step(self, state: FoldedState, batches: Batch, done: Array) -> tuple[FoldedState, Stats]:
        key = jax.random.fold_in(self._key("steps"), done)
        grads, buffers, stats = self.gradients(state.weights, batches, key)
        grads, params = optax.tree.cast((grads, self.params(state.weights)), jnp.float32)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, params)
        more = {"grad_norm": optax.tree.norm(grads), "learning_rate": self._schedule(done)}
        params = optax.apply_updates(params, updates)
        for path in sorted(self._diet & params.keys()):
            params[path] = round_at_random(params[path], fold_name(key, path))
        state = FoldedState(params | buffers, optimizer)
        return state, Stats(stats.losses, stats.means | more, stats.counts)

    def _key(self, purpose: str) -> Array:
        return fold_name(jax.random.key(self.train.seed), purpose)

    def params(self, weights: dict[str, Any]) -> dict[str, Any]:
        return {path: array for path, array in weights.items() if path in self._trained}

    def _state_layout(self) -> TrainState:
        """An optimizer's array is sharded like the weight whose path and shape it has."""
        weights = layout(self._model, self.mesh)
        replicated = NamedSharding(self.mesh, PartitionSpec())

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twin = weights.get(getattr(path[-1], "key", ""))
            placement = (
                twin.sharding if twin is not None and twin.shape == leaf.shape else replicated
            )
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=placement)

        optimizer = jax.eval_shape(self._optimizer.init, self.params(weights))
        return TrainState(weights, jax.tree.map_with_path(place, optimizer))
