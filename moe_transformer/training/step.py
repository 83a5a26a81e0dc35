"""The training state, and the one jitted step that advances it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer import sharding
from moe_transformer.config import Experiment
from moe_transformer.context import fold_name
from moe_transformer.data.rows import Rows
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.evaluation.losses import training_losses
from moe_transformer.layers import Stats
from moe_transformer.models import Batch, Model, abstract_model, build_model, model_size
from moe_transformer.models.folding import Folding, move_in, move_out, stacked_layout
from moe_transformer.models.model import choose_kernels
from moe_transformer.optim.optimizers import build_optimizer
from moe_transformer.optim.param_groups import Treatment
from moe_transformer.parameters import Arrays, arrays, demands, is_diet, layout, with_arrays
from moe_transformer.registry import register
from moe_transformer.runs.settings import TrainConfig
from moe_transformer.tasks import Task
from moe_transformer.training.logging.norms import LayerNorms
from moe_transformer.training.logging.summary import LAYER_NORMS
from moe_transformer.training.skipping import by_choice, by_loop
from moe_transformer.training.warm_start import warm_start


class TrainState(NamedTuple):
    weights: dict[str, Any]
    """By path: the parameters, and any variables that layers update without a gradient."""
    optimizer: Any
    """By stage. `skipped` counts the steps that were not finite."""
    average: dict[str, Any]
    """Under `train.ema_decay`, `weights` with the parameters' moving averages, in float32."""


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
        diet = set(arrays(self._model, is_diet))
        self._optimizer = build_optimizer(config, self._folding.per_repeat, diet)
        self._unless = by_choice if diet else by_loop
        self._treatment = Treatment(config, self._model, self._folding)
        self.norms = LayerNorms(self._model, self._folding)
        self.layout = self._state_layout()
        self.folded_layout = FoldedState(*self._folding.fold(self.layout, stacked_layout))
        self._shardings = _places(self.folded_layout)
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
        choose_kernels(self._folding.model, self.config.model.dtype)  # A step runs this copy.
        return choose_kernels(self._model, self.config.model.dtype)

    def require_memory(self) -> None:
        """For the state, and a gradient for each parameter."""
        what = f"{self.size()['params_total']:,} parameters, their gradients and the optimizer"
        require_memory(what, (self.layout, self.params(self.layout.weights)))

    def size(self) -> dict[str, int]:
        return model_size(self._model, self.train.seq_len)

    def init(self) -> FoldedState:
        """The state before the first step, created already sharded."""
        with jax.set_mesh(self.mesh):
            model = build_model(self.config, self.vocab_size, self._key("init"), self.tasks)
        model = with_arrays(model, jax.device_put(arrays(model), _places(self.layout.weights)))
        warm_start(self.config, model, self.mesh)
        return self.start_from(arrays(model))

    def start_from(self, weights: Arrays) -> FoldedState:
        """These weights, which it consumes, with an optimizer that has taken no step."""

        def start(weights: Arrays) -> FoldedState:
            _, *rest = self._fresh(self._folding.unfold(weights, jnp.unstack))
            return FoldedState(weights, *self._folding.fold(rest, jnp.stack))

        weights = self._folding.fold(weights, move_in)
        return jax.jit(start, out_shardings=self._shardings, donate_argnums=0)(weights)

    def step(self, state: TrainState, batch: Batch, done: int) -> tuple[FoldedState, Stats]:
        """The step after `done` others. It consumes `state`. `batch` has the `local_rows`."""
        state, batches = self.folded(state), self.spread(batch)
        with jax.set_mesh(self.mesh):
            return self.jitted_step(state, batches, done)

    def folded(self, state: TrainState) -> FoldedState:
        """It consumes `state`."""
        if isinstance(state, FoldedState):
            return state
        return FoldedState(*self._folding.fold(state, move_in))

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
        self, weights: Arrays, batches: Batch, done: Array | int, *, probe: bool = False
    ) -> tuple[Arrays, Arrays, Stats]:
        """The gradient over stacked micro-batches, the variables without one, and statistics.

        All are folded. A micro-batch counts by its share of the real targets, in its auxiliary
        losses too. `probe` adds the size of each layer's output to the statistics.
        """
        params = self.params(weights)
        buffers = {path: array for path, array in weights.items() if path not in params}
        total = jnp.maximum(batches["weights"].sum(), 1)
        fields: dict[str, Any] = {"probe": probe}
        fields["gradient_limit"] = self.train.clip_activation_gradients
        if steps := self.train.dropout_anneal_steps:
            fields["dropout_scale"] = jnp.maximum(1 - done / steps, 0)
        gradient = functools.partial(jax.grad(self._objective, has_aux=True), params, total)

        def accumulate(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[Any, Stats]:
            batch, key, is_last = inputs
            batch = {**batch, "context": fields | {"ends_step": is_last}}
            grads, (buffers, stats) = gradient(carry[1], batch, key)
            grads = self._treatment.unfrozen(grads)
            return (jax.tree.map(jnp.add, carry[0], grads), buffers), stats

        keys = jax.random.split(self._step_key(done), self.train.accumulate)
        inputs = batches, keys, jnp.arange(len(keys)) == len(keys) - 1
        # A sum in bfloat16 would lose the later micro-batches.
        start = optax.tree.zeros_like(params, jnp.float32 if len(keys) > 1 else None), buffers
        (grads, buffers), stats = jax.lax.scan(accumulate, start, inputs)
        return grads, buffers, jax.tree.map(lambda a: a.sum(0), stats)

    def _objective(
        self, params: Arrays, total: Array, buffers: Arrays, batch: Batch, key: Array
    ) -> tuple[Array, tuple[Arrays, Stats]]:
        model = with_arrays(self._folding.model, self._treatment.as_used(params, key) | buffers)
        x_BxLxD, _, stats = model(batch, key=key)
        each = functools.partial(training_losses, self.config)
        nats_BxL, terms = model.from_logits(each, x_BxLxD, batch)
        shares_BxL = batch["weights"] / total
        loss = (shares_BxL * nats_BxL).sum()
        losses = stats.losses | self._treatment.penalties(params)
        losses, means = jax.tree.map(lambda a: a * shares_BxL.sum(), (losses, stats.means))
        losses |= {name: (shares_BxL * term_BxL).sum() for name, term_BxL in terms.items()}
        objective = loss + sum(losses.values())
        stats = Stats(losses, means | {"loss": loss}, stats.counts)
        return objective, (arrays(model, nnx.Not(nnx.Param)), stats)

    def _step(self, state: FoldedState, batches: Batch, done: Array) -> tuple[FoldedState, Stats]:
        grads, buffers, stats = self.gradients(state.weights, batches, done)
        norms, rate = self.norms(grads), self._schedule(done)
        norm = jnp.linalg.norm(norms)
        is_bad = ~jnp.isfinite(norm + stats.means["loss"] + sum(stats.losses.values()))

        def update(state: FoldedState, grads: Arrays) -> FoldedState:
            params, key = self.params(state.weights), self._step_key(done)
            wide_grads, wide = optax.tree.cast((grads, params), jnp.float32)
            direction, stages = self._optimizer.update(
                wide_grads, state.optimizer, wide, grad_norm=norm
            )
            weights = self._treatment.stepped(params, direction, rate, key) | buffers
            average = self._averaged(state.average, weights, done)
            return FoldedState(weights, state.optimizer | dict(stages), average)

        state = self._unless(is_bad, update, state, grads)
        before = state.optimizer["skipped"]
        counts = {"total": before["total"] + is_bad, "in_a_row": (before["in_a_row"] + 1) * is_bad}
        more = {"grad_norm": norm, LAYER_NORMS: norms, "learning_rate": rate}
        more |= {"skipped_steps": counts["total"], "skipped_in_a_row": counts["in_a_row"]}
        state = FoldedState(state.weights, state.optimizer | {"skipped": counts}, state.average)
        return state, Stats(stats.losses, stats.means | more, stats.counts)

    def _averaged(self, average: Arrays, weights: Arrays, done: Array) -> Arrays:
        """Corrected for its start, as Adam's moments are, so the initial weights have no share."""
        if not (decay := self.train.ema_decay):
            return {}
        share = (1 - decay) / -jnp.expm1((done + 1) * math.log(decay))
        params = optax.tree.cast(self.params(weights), jnp.float32)
        return weights | optax.incremental_update(params, self.params(average), share)

    def fresh_average(self, weights: Arrays) -> Arrays:
        wide = weights | optax.tree.cast(self.params(weights), jnp.float32)
        return jax.tree.map(jnp.copy, wide) if self.train.ema_decay else {}

    def _fresh(self, weights: Arrays) -> TrainState:
        stages = self._optimizer.init(optax.tree.cast(self.params(weights), jnp.float32))
        skipped = {"total": jnp.int32(0), "in_a_row": jnp.int32(0)}
        return TrainState(weights, {**stages, "skipped": skipped}, self.fresh_average(weights))

    def _step_key(self, done: Array | int) -> Array:
        return jax.random.fold_in(self._key("steps"), done)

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

        return jax.tree.map_with_path(place, jax.eval_shape(self._fresh, weights))


def _places(layout: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, layout)
