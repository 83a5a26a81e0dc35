"""Puts a step on a mesh: its model, the layout of its state and its batches, and its programs."""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name
from moe_transformer.core.parameters import (
    Arrays,
    Weight,
    arrays,
    demands,
    is_diet,
    layout,
    variables,
    with_arrays,
)
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data.packing import Rows
from moe_transformer.distributed import cluster
from moe_transformer.distributed.chips import peak_flops
from moe_transformer.distributed.gpu_flags import compiler_options
from moe_transformer.distributed.memory import require_memory
from moe_transformer.kernels import choices
from moe_transformer.kernels.contest import Contest
from moe_transformer.layers import Stats
from moe_transformer.layers.loss_weights import collect_loss_weights
from moe_transformer.models import Batch, Model, abstract_model, model_size
from moe_transformer.models.layer_paths import LayerPaths
from moe_transformer.models.model import choose_kernels, initial_arrays
from moe_transformer.models.size import FlopCount
from moe_transformer.models.stack import stack_repeats
from moe_transformer.optim.optimizers import build_optimizer
from moe_transformer.optim.param_groups import ParamGroups, frozen_buffers, frozen_paths
from moe_transformer.optim.qk_clip import QKClip
from moe_transformer.training.layer_norms import LayerNorms
from moe_transformer.training.objectives import build_objective, output_loss_weights
from moe_transformer.training.settings import TrainConfig
from moe_transformer.training.step import Hyper, Step, TrainState
from moe_transformer.training.tuning import tune
from moe_transformer.training.warm_start import warm_start


def require_mesh_fit(config: Experiment, model: Model, mesh: Mesh) -> None:
    train = config[TrainConfig]
    rows = train.batch_size // train.accumulate
    what = f"a micro-batch of train.batch_size / train.accumulate = {rows} sequences"
    length = sharding.Demand(f"train.seq_len={train.seq_len}", train.seq_len, "length")
    sharding.require_fit(mesh, [sharding.Demand(what, rows, "batch"), length, *demands(model)])


class Trainer:
    """Making one checks the config and the mesh, and allocates nothing.

    `will_run` also has each layer choose its kernel, and refuses a state too large for the memory.
    `model` is the `abstract_model`, if the caller has made it. A frozen matrix whose path is in
    `narrow` is held in bfloat16. `run_dir` is where the objective keeps its files.
    """

    def __init__(
        self,
        config: Experiment,
        vocab_size: int,
        mesh: Mesh,
        tasks: Sequence[Task] = (),
        *,
        will_run: bool = False,
        model: Model | None = None,
        narrow: Collection[str] = (),
        run_dir: Path | None = None,
    ) -> None:
        self.config, self.vocab_size, self.mesh = config, vocab_size, mesh
        self.train = train = config[TrainConfig]
        self.unstacked = layers = model or abstract_model(config, vocab_size, tasks)
        """With a module for each layer, whose paths are those of rules and checkpoints."""
        self._frozen = frozen_paths(config, layers)
        for path, w in variables(layers, Weight).items():
            if path in narrow and path in self._frozen:
                w.set_raw_value(jax.ShapeDtypeStruct(w.shape, jnp.bfloat16))
        require_mesh_fit(config, layers, mesh)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.kernels = choose_kernels(layers, config.model.dtype) if will_run else []
            self.device = sharding.target_device()
        self.peak_flops = mesh.size * (train.peak_flops or peak_flops(self.device.kind))
        """Of the whole mesh, or 0 if it is not known."""
        self.choices: Mapping[str, str] = {}
        """The kernel for each case, once `tune` has measured them."""
        self.compiler_options = compiler_options(
            self.device.platform, deterministic=train.deterministic
        )
        self.tasks, self.size = layers.tasks, model_size(layers, train.seq_len)

        self._params = arrays(layers, nnx.Param)
        model = stack_repeats(layers, self._frozen)
        self.paths = LayerPaths(model)
        groups, diet = ParamGroups(config, layers, self.paths), set(arrays(layers, is_diet))
        optimizer = build_optimizer(config, self._params, diet, groups.per_repeat)
        norms, qk_clip = LayerNorms(layers, self.paths), QKClip(layers, self.paths)
        self.pure = Step(
            config,
            model,
            optimizer,
            groups,
            norms,
            qk_clip,
            build_objective(config, run_dir),
            FlopCount(layers),
            frozen_buffers(config, layers, self._frozen),
        )
        self._schedule = register.schedule[train.schedule](config)
        self.loss_weights = collect_loss_weights(model)
        self.loss_weights["train"] = dict(output_loss_weights(config).items)

        self._replicated = NamedSharding(mesh, PartitionSpec())
        self.layout = self._state_layout()
        self._batch_shape = train.accumulate, train.batch_size // train.accumulate
        batch_spec = sharding.spec((None, "batch"), self._batch_shape, mesh)
        self._batch_sharding = NamedSharding(mesh, batch_spec)
        if will_run:
            what = f"{self.size['params_total']:,} parameters, their gradients and the optimizer"
            require_memory(what, (self.layout, self.layout.params))
        self.train_step = self._jit(
            self.pure.train_step, donate=True, outputs=(_places(self.layout), self._replicated)
        )
        self.weight_norms = self._jit(self.pure.norms.__call__, outputs=self._replicated)

    def contests(self) -> dict[str, Contest]:
        """The choices of kernel in a step, by case."""

        def trace() -> None:
            for task in self.tasks:
                jax.eval_shape(lambda *a: self.pure.gradients(*a), *self.abstract_arguments(task))

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return choices.contests_in(trace)

    def tune(self, recorded: Mapping[str, str]) -> None:
        """Call it before the first step, and before the state takes the devices' memory."""
        self.choices = tune(self.contests(), recorded, self.mesh, self.compiler_options)

    def init(self) -> TrainState:
        """The state before the first step, created already sharded."""
        model = with_arrays(self.unstacked, self.initial(arrays(self.unstacked)))
        warm_start(self.config, model, self.mesh)
        return self.start_from(self.paths.stack(arrays(model)))

    def initial(self, paths: Collection[str]) -> Arrays:
        """The first values of these arrays, unstacked."""
        model, key, places = self.unstacked, self._key("init"), layout(self.unstacked, self.mesh)
        with jax.set_mesh(self.mesh):
            values = initial_arrays(model, self.config, self.vocab_size, key, self._jit, paths)
        return jax.device_put(values, {path: places[path].sharding for path in paths})

    def start_from(self, weights: Arrays) -> TrainState:
        """These stacked weights, which it consumes, with an optimizer that has taken no step."""
        return self._jit(self._fresh, donate=True, outputs=_places(self.layout))(weights)

    def step(self, state: TrainState, batch: Batch, done: int) -> tuple[TrainState, Stats]:
        """The step after `done` others. It consumes `state`. `batch` has the `local_rows`."""
        return self.spread_step(state, self.spread(batch), done)

    def spread_step(self, state: TrainState, batch: Batch, done: int) -> tuple[TrainState, Stats]:
        """As `step`, for a batch that is already `spread`."""
        arguments = state, batch, self.hyper(done)
        with jax.set_mesh(self.mesh), choices.using(self.choices):
            return self.train_step(*arguments)

    def compile_step(self, batch: Batch) -> None:
        """For batches like this one. It needs no state, so it can run while that is made."""
        arguments = self.layout, self.spread(batch), self.hyper(0)
        with jax.set_mesh(self.mesh), choices.using(self.choices):
            self.train_step.lower(*arguments).compile()

    def hyper(self, done: int) -> Hyper:
        rate = np.float32(self._schedule(np.int32(done)))
        return self._constants._replace(done=np.int32(done), learning_rate=rate)

    def trace(self, task: Task | None = None) -> jax.stages.Traced:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), choices.using(self.choices):
            return self.train_step.trace(*self.abstract_arguments(task))

    def lower(self, task: Task | None = None) -> jax.stages.Lowered:
        """The step's program for the mesh's devices, which need not be attached."""
        platform = {"gpu": "cuda"}.get(self.device.platform, self.device.platform)
        platforms = (platform,) if isinstance(self.mesh, jax.sharding.AbstractMesh) else None
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.trace(task).lower(lowering_platforms=platforms)

    def abstract_arguments(self, task: Task | None = None) -> tuple[TrainState, Batch, Hyper]:
        task = task or self.tasks[0]
        row: Any = Rows(self.config, task, 0, self.train.seq_len).collate([[]])
        batch: Any = {"task": task} | {
            name: jax.ShapeDtypeStruct(
                (*self._batch_shape, *a.shape[1:]), a.dtype, sharding=self._batch_sharding
            )
            for name, a in row.items()
        }
        hyper = jax.eval_shape(self._first_hyper)
        hyper = jax.tree.map(lambda a: a.update(sharding=self._replicated), hyper)
        return self.layout, batch, hyper._replace(given=self.pure.objective.layout(self.mesh))

    @functools.cached_property
    def local_rows(self) -> list[range]:
        """The rows of a step's batch that this process's devices hold, in order."""
        held_AxB = np.zeros(self._batch_shape, bool)
        indices = self._batch_sharding.addressable_devices_indices_map(self._batch_shape)
        for index in indices.values():
            held_AxB[index] = True
        edges = np.flatnonzero(np.diff(held_AxB.ravel(), prepend=False, append=False))
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def spread(self, batch: Batch) -> Batch:
        """The whole step's stacked micro-batches, of which each process gives its own rows."""
        batch = jax.tree.map(lambda a: a.reshape(self.train.accumulate, -1, *a.shape[1:]), batch)
        if cluster.size() == 1:
            return jax.device_put(batch, self._batch_sharding)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(
                self._batch_sharding, a, (*self._batch_shape, *a.shape[2:])
            ),
            batch,
        )

    def model(self, weights: Arrays) -> Model:
        return with_arrays(self.pure.model, weights)

    def divided(self, weights: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """Into the trainable, the frozen and the buffers."""
        frozen = {path: a for path, a in weights.items() if path in self._frozen}
        buffers = {path: a for path, a in weights.items() if path not in self._params}
        return {p: weights[p] for p in weights.keys() - frozen - buffers.keys()}, frozen, buffers

    @functools.cached_property
    def _constants(self) -> Hyper:
        hyper = self._first_hyper()
        hyper = hyper if cluster.size() > 1 else jax.device_put(hyper, self._replicated)
        return hyper._replace(given=self.pure.objective.load(self.mesh))

    def _first_hyper(self) -> Hyper:
        weights, factors = jax.tree.map(np.float32, self.loss_weights), self.pure.groups.factors
        return Hyper(self._key("steps"), np.int32(0), np.float32(0), factors, weights)

    def _key(self, purpose: str) -> jax.Array:
        return fold_name(jax.random.key(self.train.seed), purpose)

    def _fresh(self, weights: Arrays) -> TrainState:
        params, frozen, buffers = self.divided(weights)
        wide = optax.tree.cast(params, jnp.float32)
        stages = self.pure.optimizer.init(self.paths.unstack(wide, jnp.unstack))
        skipped = {"total": jnp.int32(0), "in_a_row": jnp.int32(0)}
        optimizer = self.paths.stack({**stages, "skipped": skipped}, jnp.stack)
        return TrainState(params, frozen, buffers, optimizer, wide if self.train.ema_decay else {})

    def _state_layout(self) -> TrainState:
        """An optimizer's array is sharded like the weight whose path and shape it has."""
        weights = layout(self.pure.model, self.mesh)

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twin = weights.get(getattr(path[-1], "key", ""))
            is_like = twin is not None and twin.shape == leaf.shape
            own = twin.sharding if twin is not None and is_like else self._replicated
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=own)

        return jax.tree.map_with_path(place, jax.eval_shape(self._fresh, weights))

    def _jit(self, f: Any, *, donate: bool = False, outputs: Any = None) -> jax.stages.Wrapped:
        """With `donate`, the function consumes its first argument."""
        return jax.jit(
            f,
            donate_argnums=(0,) if donate else (),
            out_shardings=outputs,
            compiler_options=self.compiler_options or None,
        )


def _places(layout: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, layout)
