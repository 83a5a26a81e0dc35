"""Puts a step on a mesh: its model, the layout of its state and its batches, and its programs."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer.core import sharding
from moe_transformer.core.config import Experiment
from moe_transformer.core.context import fold_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    Arrays,
    demands,
    layout,
    logical_axes,
    with_arrays,
)
from moe_transformer.core.ramp import Ramp
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data.packing import NO_FIELDS, Rows
from moe_transformer.distributed import cluster
from moe_transformer.distributed.chips import peak_flops
from moe_transformer.distributed.gpu_flags import compiler_options
from moe_transformer.distributed.memory import require_memory
from moe_transformer.layers import Stats
from moe_transformer.layers.layer import collect_loss_weights
from moe_transformer.models import Batch, Model, abstract_model, model_size
from moe_transformer.models.building import InitialValues, try_kernels
from moe_transformer.models.by_layer import LayerPaths, in_bfloat16
from moe_transformer.optim.offload import on_host
from moe_transformer.optim.state_axes import state_axes
from moe_transformer.optim.update import frozen_paths, refuse_to_train_packed
from moe_transformer.training.objectives import Objective, build_objective, output_loss_weights
from moe_transformer.training.settings import TrainConfig
from moe_transformer.training.step import Hyper, TrainState, TrainStep
from moe_transformer.training.warm_start import warm_start


def require_mesh_fit(config: Experiment, model: Model, mesh: Mesh) -> None:
    train = config[TrainConfig]
    rows = train.batch_size // train.accumulate
    what = f"a micro-batch of train.batch_size / train.accumulate = {rows} sequences"
    length = sharding.Demand(f"train.seq_len={train.seq_len}", train.seq_len, "length")
    needs = [sharding.Demand(what, rows, "batch"), length, *demands(model)]
    if mesh.shape["stage"] > 1 and not any(need.axis == "layers" for need in needs):
        raise UserError(
            f"--mesh stage={mesh.shape['stage']} shards repeated blocks, and {config.model.layers} "
            "has none. Repeat some, as in (global,moe)*8, or give those devices to data or fsdp."
        )
    sharding.require_fit(mesh, needs)


class Trainer:
    """Making one checks the config and the mesh, and allocates nothing.

    `will_run` also has each layer try its kernel, and refuses a state too large for the memory.
    `model` is the `abstract_model`, if the caller has made it. A frozen matrix whose path is in
    `bfloat16_paths` is held so. `run_dir` is where the objective keeps its files. `fields` are
    those that the data adds to a batch.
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
        bfloat16_paths: Collection[str] = (),
        run_dir: Path | None = None,
        fields: Mapping[str, np.dtype] = NO_FIELDS,
    ) -> None:
        self.config, self.vocab_size, self.mesh = config, vocab_size, mesh
        self._fields = fields
        self.train = train = config[TrainConfig]
        model = model or abstract_model(config, vocab_size, tasks, mesh.shape["stage"])
        model = in_bfloat16(model, frozen_paths(config, model).intersection(bfloat16_paths))
        if will_run:
            refuse_to_train_packed(config, model)
        require_mesh_fit(config, model, mesh)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            self.kernel_names = try_kernels(model, config.model.dtype) if will_run else []
            self.device = sharding.target_device()
        self.peak_flops = mesh.size * (train.peak_flops or peak_flops(self.device.kind))
        """Of the whole mesh, or 0 if it is not known."""
        self.compiler_options = compiler_options(
            self.device.platform, deterministic=train.deterministic
        )
        self.abstract_model, self.paths = model, LayerPaths(model)
        self.tasks, self.size = model.tasks, model_size(model, train.seq_len)
        self.loss_weights = collect_loss_weights(model)
        self.loss_weights["train"] = dict(output_loss_weights(config).items)
        self.pure = TrainStep(config, model, build_objective(config, run_dir, model))
        self._schedule = register.schedule[train.schedule](config)

        self._replicated = NamedSharding(mesh, PartitionSpec())
        self.layout = self._state_layout()
        self.ramp = Ramp(train)
        self._batch_shape = train.accumulate, train.batch_size // train.accumulate
        batch_spec = sharding.spec((None, "batch"), self._batch_shape, mesh)
        self._batch_sharding = NamedSharding(mesh, batch_spec)
        if will_run:
            what = f"{self.size['params_total']:,} parameters, their gradients and the optimizer"
            require_memory(what, (self.layout, self.layout.params))
        self.train_step = self._jit(
            self.pure.train_step, donate=True, outputs=(_places(self.layout), self._replicated)
        )
        self.start_program = self._jit(self._started, donate=True, outputs=_places(self.layout))
        self.weight_norms = self._jit(self.pure.norms.__call__, outputs=self._replicated)

    def init(self) -> TrainState:
        """Returns the state before the first step, created already sharded."""
        weights = self.paths.fill(self.layout.weights, self.initial_values())
        return self.start_from(warm_start(self.config, self.abstract_model, weights))

    def initial_values(self) -> InitialValues:
        key = self._key("init")
        return InitialValues(self.abstract_model, self.config, self.vocab_size, key, self._jit)

    def start_from(self, weights: Arrays) -> TrainState:
        """Consumes these weights, and adds an optimizer that has taken no step."""
        return self.start_program(weights)

    def step(self, state: TrainState, batch: Batch, done: int) -> tuple[TrainState, Stats]:
        """Takes the step after `done` others. It consumes `state`. `batch` has `local_rows`."""
        return self.sharded_step(state, self.shard_batch(batch), done)

    def sharded_step(self, state: TrainState, batch: Batch, done: int) -> tuple[TrainState, Stats]:
        """As `step`, for what `shard_batch` gave."""
        arguments = state, batch, self.hyper(done)
        with jax.set_mesh(self.mesh):
            return self.train_step(*arguments)

    def compile_step(self, batch: Batch) -> None:
        """For batches like this one. It needs no state, so it can run while that is made."""
        arguments = self.layout, self.shard_batch(batch), self.hyper(0)
        with jax.set_mesh(self.mesh):
            self.train_step.lower(*arguments).compile()

    def hyper(self, done: int) -> Hyper:
        rate = np.float32(self._schedule(np.int32(done)))
        return self._constants._replace(done=np.int32(done), learning_rate=rate)

    def trace(self, task: Task | None = None) -> jax.stages.Traced:
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.train_step.trace(*self.abstract_arguments(task))

    def lower(self, task: Task | None = None) -> jax.stages.Lowered:
        """The step's program for the mesh's devices, which need not be attached."""
        platform = {"gpu": "cuda"}.get(self.device.platform, self.device.platform)
        platforms = (platform,) if isinstance(self.mesh, jax.sharding.AbstractMesh) else None
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return self.trace(task).lower(lowering_platforms=platforms)

    def abstract_arguments(self, task: Task | None = None) -> tuple[TrainState, Batch, Hyper]:
        task = task or self.tasks[0]
        row: Any = Rows(self.config, task, 0, self.train.seq_len, fields=self._fields).collate([[]])
        row = self.pure.objective.with_fields(row)
        batch: Any = {"task": task} | {
            name: jax.ShapeDtypeStruct(
                (*self._batch_shape, *a.shape[1:]), a.dtype, sharding=self._batch_sharding
            )
            for name, a in row.items()
        }
        hyper = jax.eval_shape(self._first_hyper)
        hyper = jax.tree.map(lambda a: a.update(sharding=self._replicated), hyper)
        return (
            self.layout,
            batch,
            hyper._replace(objective_arrays=self.pure.objective.layout(self.mesh)),
        )

    def local_rows(self, done: int = 0) -> list[range]:
        """The rows of a step's batch that this process's devices hold, in order."""
        held_B = self._held_rows
        held_AxB = np.tile(held_B, len(self.ramp.rows(done)) // len(held_B))
        edges = np.flatnonzero(np.diff(held_AxB, prepend=False, append=False))
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def shard_batch(self, batch: Batch) -> Batch:
        """Returns the whole step's stacked micro-batches, of which each process gives its rows."""
        count = self.train.accumulate
        if self.train.batch_ramp:
            count = len(batch["tokens"]) // int(self._held_rows.sum())
        batch = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), batch)
        if cluster.size() == 1:
            return jax.device_put(batch, self._batch_sharding)
        return jax.tree.map(
            lambda a: jax.make_array_from_process_local_data(
                self._batch_sharding, a, (count, len(self._held_rows), *a.shape[2:])
            ),
            batch,
        )

    @functools.cached_property
    def _held_rows(self) -> np.ndarray:
        """Whether this process's devices hold each row of a micro-batch."""
        held_AxB = np.zeros(self._batch_shape, bool)
        indices = self._batch_sharding.addressable_devices_indices_map(self._batch_shape)
        for index in indices.values():
            held_AxB[index] = True
        return held_AxB[0]

    def model(self, weights: Arrays) -> Model:
        return with_arrays(self.abstract_model, weights)

    def loaded_objective(self) -> Objective:
        objective = copy.copy(self.pure.objective)
        objective.given = self._constants.objective_arrays
        return objective

    @functools.cached_property
    def _constants(self) -> Hyper:
        hyper = self._first_hyper()
        hyper = hyper if cluster.size() > 1 else jax.device_put(hyper, self._replicated)
        return hyper._replace(objective_arrays=self.pure.objective.load(self.mesh))

    def _started(self, weights: Arrays) -> TrainState:
        return jax.tree.map(sharding.in_memory_of, self.layout, self.pure.start(weights))

    def _first_hyper(self) -> Hyper:
        weights, factors = jax.tree.map(np.float32, self.loss_weights), self.pure.groups.factors
        return Hyper(self._key("steps"), np.int32(0), np.float32(0), factors, weights)

    def _key(self, purpose: str) -> jax.Array:
        return fold_name(jax.random.key(self.train.seed), purpose)

    def _state_layout(self) -> TrainState:
        """Returns the shape, dtype and sharding of each array of the state."""
        weights, axes = layout(self.abstract_model, self.mesh), logical_axes(self.abstract_model)

        def place(tree_path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            spec = sharding.spec(
                state_axes(tree_path, leaf.shape, weights, axes), leaf.shape, self.mesh
            )
            return jax.ShapeDtypeStruct(
                leaf.shape, leaf.dtype, sharding=NamedSharding(self.mesh, spec)
            )

        state = jax.tree.map_with_path(place, jax.eval_shape(self.pure.start, weights))
        if self.train.offload == "optimizer":
            return state._replace(optimizer=on_host(state.optimizer, self.paths))
        return state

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
