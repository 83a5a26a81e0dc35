"""One optimizer step, as a pure function of the state, a batch and the hyperparameters."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import Arrays, arrays, with_arrays
from moe_transformer.core.sharding import on_cpu, shards
from moe_transformer.core.tasks import Task
from moe_transformer.layers import Stats
from moe_transformer.models import Batch, Model
from moe_transformer.models.pipeline import over_micro_batches
from moe_transformer.models.size import FlopCount
from moe_transformer.optim.offload import has_host_arrays
from moe_transformer.optim.qk_clip import QKClip
from moe_transformer.optim.update import Factors, ParamGroups, Updater, frozen_buffers, frozen_paths
from moe_transformer.training.layer_norms import LayerNorms
from moe_transformer.training.objectives import Objective
from moe_transformer.training.step_counts import with_counters, with_totals

LAYER_GRAD_NORMS = "layer_grad_norms"
"""A statistic that has one value for each layer."""
FLOPS_CHANGE = "flops_change"
"""What the step's routing added to the forward FLOPs that a row was expected to take."""


class TrainState(NamedTuple):
    """Arrays by path. Those of repeated layers are stacked."""

    params: Arrays
    """The trainable ones. Only they have gradients, moments and an EMA."""
    frozen: Arrays
    buffers: Arrays
    """What layers update themselves, without a gradient."""
    optimizer: Any
    """By stage. `skipped` counts the steps that were not finite."""
    ema: Arrays
    """Under `train.ema_decay`, the exponential moving average of `params`, in float32."""

    @property
    def weights(self) -> Arrays:
        return self.params | self.frozen | self.buffers


class Hyper(NamedTuple):
    """What may differ between steps or runs that share one compiled program."""

    key: Array
    done: Any
    """How many steps came before."""
    learning_rate: Any
    factors: Factors
    loss_weights: Mapping[str, Mapping[str, Any]]
    objective_arrays: Any = None
    """What the objective's `load` gave."""


class TrainStep:
    """What a step's program is made from. `model` is abstract."""

    def __init__(self, config: Experiment, model: Model, objective: Objective) -> None:
        self.config, self.model, self.objective = config, model, objective
        self.groups = ParamGroups(config, model)
        self.updater = Updater(config, model, self.groups)
        self.norms, self.qk_clip, self.flops = LayerNorms(model), QKClip(model), FlopCount(model)
        self._frozen = frozen_paths(config, model)
        self._frozen_buffers = frozen_buffers(config, model, self._frozen)

    def start(self, weights: Arrays) -> TrainState:
        """Returns the state of these weights before any step."""
        params, frozen, buffers = self.divided(weights)
        skipped = {"total": jnp.int32(0), "in_a_row": jnp.int32(0)}
        optimizer = self.updater.init(params) | {"skipped": skipped}
        ema = optax.tree.cast(params, jnp.float32) if self.config.train.ema_decay else {}
        return TrainState(params, frozen, buffers, optimizer, ema)

    def divided(self, weights: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """Returns the trainable parameters, the frozen ones and the buffers."""
        all_params = arrays(self.model, nnx.Param)
        params = {path: weights[path] for path in all_params if path not in self._frozen}
        frozen = {path: weights[path] for path in all_params if path in self._frozen}
        return params, frozen, {path: a for path, a in weights.items() if path not in all_params}

    def train_step(self, state: TrainState, batch: Batch, hyper: Hyper) -> tuple[TrainState, Stats]:
        """`batch` holds stacked micro-batches. Skips the update if the gradients are not finite."""
        grads, buffers, stats = self.gradients(state, batch, hyper)
        layer_norms = self.norms(grads)
        grad_norm = jnp.linalg.norm(layer_norms)
        is_bad = ~jnp.isfinite(grad_norm + stats.means["loss"] + sum(stats.losses.values()))

        def update(state: TrainState, grads: Arrays) -> TrainState:
            key = jax.random.fold_in(hyper.key, hyper.done)
            params, optimizer = self.updater(
                state.params,
                grads,
                state.optimizer,
                grad_norm,
                hyper.learning_rate,
                hyper.factors,
                key,
            )
            params = self.qk_clip(params, stats.maxima)
            return TrainState(
                params, {}, buffers, optimizer, self._averaged(state.ema, params, hyper.done)
            )

        new = _unless(is_bad, update, state._replace(frozen={}), grads)
        before = state.optimizer["skipped"]
        skipped = {"total": before["total"] + is_bad, "in_a_row": (before["in_a_row"] + 1) * is_bad}
        flops_change = self.flops.change(*row_sizes(self.model, batch), stats.means)
        step_means = {
            "grad_norm": grad_norm,
            LAYER_GRAD_NORMS: layer_norms,
            "learning_rate": hyper.learning_rate,
            FLOPS_CHANGE: jnp.float32(flops_change),
            "skipped_steps": skipped["total"],
            "skipped_in_a_row": skipped["in_a_row"],
        }
        new = new._replace(frozen=state.frozen, optimizer=new.optimizer | {"skipped": skipped})
        return new, stats | Stats(means=step_means)

    def gradients(
        self, state: TrainState, batch: Batch, hyper: Hyper, *, probe: bool = False
    ) -> tuple[Arrays, Arrays, Stats]:
        """Accumulates the gradients of the micro-batches. Also gives the buffers and statistics.

        A micro-batch counts by its share of the objective's `size`, in its auxiliary losses too.
        `probe` adds the size of each layer's output to the statistics.
        """
        train, total = self.config.train, jnp.maximum(jax.vmap(self.objective.size)(batch).sum(), 1)
        options: dict[str, Any] = {"probe": probe, "loss_weights": hyper.loss_weights}
        options["gradient_limit"] = train.clip_activation_gradients
        if train.dropout_anneal_steps:
            options["dropout_scale"] = jnp.maximum(1 - hyper.done / train.dropout_anneal_steps, 0)
        objective = copy.copy(self.objective)
        objective.given = hyper.objective_arrays
        count = len(batch["tokens"])
        abstract, counters = with_counters(self.model) if count > 1 else (self.model, {})

        def loss_of(params: Arrays, buffers: Arrays, batch: Batch, key: Array, last: Any) -> Any:
            params = params | state.frozen
            weights = self.groups.with_noise(params, hyper.factors, key) | buffers
            model = with_arrays(abstract, weights).with_options(**options, ends_step=last)
            loss, stats = objective(model, batch, key)
            losses = stats.losses | self.groups.penalties(params, hyper.factors)
            share = objective.size(batch) / total
            losses, means = jax.tree.map(
                lambda a: a * share, (losses, stats.means | {"loss": loss})
            )
            stats = Stats(losses, means, stats.counts, maxima=stats.maxima)
            unchanged = {path: a for path, a in buffers.items() if path in self._frozen_buffers}
            new_buffers = arrays(model, nnx.Not(nnx.Param)) | unchanged
            return means["loss"] + sum(losses.values()), (new_buffers, stats)

        keys = jax.random.split(jax.random.fold_in(hyper.key, hyper.done), count)
        inputs = batch, keys, jnp.arange(count) == count - 1
        is_staged = shards("layers", jax.sharding.get_abstract_mesh()) > 1
        others = state.frozen, hyper.objective_arrays
        accumulated = functools.partial(_streamed, others) if is_staged else _in_turn
        buffers = state.buffers | counters
        if counters:  # Of this pass, the compiler keeps only the forward half.
            buffers = with_totals(
                buffers, accumulated(loss_of, state.params, buffers, inputs)[1][0]
            )
        grads, (buffers, stats) = accumulated(loss_of, state.params, buffers, inputs)
        buffers = {path: buffers[path] for path in state.buffers}
        maxima = Stats(maxima={name: a.max(0) for name, a in stats.maxima.items()})
        return grads, buffers, jax.tree.map(lambda a: a.sum(0), stats) | maxima

    def _averaged(self, ema: Arrays, params: Arrays, done: Array) -> Arrays:
        """Corrected for its start, as Adam's moments are, so the initial weights have no share."""
        if not (decay := self.config.train.ema_decay):
            return {}
        share = (1 - decay) / -jnp.expm1((done + 1) * math.log(decay))
        return optax.incremental_update(optax.tree.cast(params, jnp.float32), ema, share)


def row_sizes(model: Model, batch: Any) -> tuple[Task, int, int]:
    """The task of a batch, stacked or not, and the lengths of a row's tokens and inputs."""
    input_length = batch["input_segments"].shape[-1] if "input_segments" in batch else 0
    return batch.get("task", model.tasks[0]), batch["tokens"].shape[-1], input_length


def _in_turn(loss_of: Callable[..., Any], params: Arrays, buffers: Arrays, inputs: Any) -> Any:
    """Returns the summed gradients, and the last buffers with the stacked statistics."""

    def accumulate(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[Any, Stats]:
        summed, buffers = carry
        grads, (buffers, stats) = jax.grad(loss_of, has_aux=True)(params, buffers, *inputs)
        return (jax.tree.map(jnp.add, summed, grads), buffers), stats

    # A sum in bfloat16 would lose the later micro-batches.
    zeros = optax.tree.zeros_like(params, jnp.float32 if len(inputs[1]) > 1 else None)
    (grads, buffers), stats = jax.lax.scan(accumulate, (zeros, buffers), inputs)
    return grads, (buffers, stats)


def _streamed(
    others: Any, loss_of: Callable[..., Any], params: Arrays, buffers: Arrays, inputs: Any
) -> Any:
    """As `_in_turn`, through stages. `others` are the weights that do not train."""

    def total(params: Arrays) -> Any:
        loss = functools.partial(loss_of, params)
        return over_micro_batches(loss, (params, others), buffers, inputs)

    return jax.grad(total, has_aux=True)(optax.tree.cast(params, jnp.float32))


def _unless(skips: Array, update: Callable[..., Any], state: TrainState, grads: Arrays) -> Any:
    """On a CPU, a loop that runs once or not at all: under `cond` or `where` it copies the moments.

    A GPU would wait for the host in such a loop. A diet hardly has moments, and in a loop XLA
    widens its weights. Moments on the host need the loop, as `where` would fetch them all.
    """
    if ("diet" in state.optimizer or not on_cpu()) and not has_host_arrays(state.optimizer):
        return optax.tree.where(skips, state, update(state, grads))

    def once(number: Array, state: TrainState) -> TrainState:
        # Without the barrier, the compiler works on the inputs before the loop, and stores that.
        return update(state, jax.lax.optimization_barrier((grads, number))[0])

    return jax.lax.fori_loop(0, 1 - skips, once, state)
