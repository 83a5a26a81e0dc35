"""Loads a trained model from its run directory alone."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from moe_transformer.core.config import Experiment, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import layout, with_arrays
from moe_transformer.core.sharding import make_mesh, target_device
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.kernels.choice import Kernels
from moe_transformer.models import Model
from moe_transformer.models.building import InitialValues, try_kernels, use_kernels
from moe_transformer.models.by_layer import (
    Keys,
    LayerPaths,
    by_keys,
    in_bfloat16,
    layer_variables,
)
from moe_transformer.models.model import body
from moe_transformer.runs.record import read_record
from moe_transformer.runs.recovery import newest_readable
from moe_transformer.runs.source import CheckpointStep, Source, read_source
from moe_transformer.runs.weights import differing
from moe_transformer.storage.paths import run_path


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Run:
    """A model at one step of its training, ready to evaluate or decode."""

    directory: Path
    step: int
    config: Experiment = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    mesh: Mesh = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.directory)


def load(
    run_dir: Run | str | Path,
    *,
    step: CheckpointStep = None,
    settings: Mapping[str, Any] | None = None,
    mesh: str | None = None,
) -> Run:
    """The run at `step`, by default its newest. `settings` may change what no weight depends on."""
    source, devices = source_of(run_dir, step, settings), make_mesh(mesh)
    cluster.require_same(
        {"--step": source.step, "--mesh": dict(devices.shape), **flatten(source.config.to_dict())}
    )
    with ThreadPoolExecutor(1) as meanwhile:  # An error there is met again in reading.
        if source.model is None and cluster.size() == 1:
            meanwhile.submit(lambda: source.stored)
        model = source.abstract_model(source.config, devices.shape["stage"])
    with jax.set_mesh(devices):
        try_kernels(model, source.config.model.dtype)
        use_kernels(model, Kernels(faulty=source.record.kernels.faulty(target_device())))

    def read(step: int) -> Model:
        at_step = source if step == source.step else dataclasses.replace(source, step=step)
        return read_model(at_step, model, devices)

    if step is None and not isinstance(run_dir, Run):
        number, model = newest_readable(source.directory, source.step, read)
    else:
        number, model = source.step, read(source.step)
    return Run(
        directory=source.directory,
        step=number,
        config=source.config,
        tokenizer=source.tokenizer,
        model=model,
        mesh=devices,
    )


def read_model(source: Source, model: Model, mesh: Mesh) -> Model:
    """Returns an abstract model with the source's weights. A matrix in bfloat16 stays so."""
    router_state = _router_state(model)
    reader = source.weights(model, optional=router_state)
    model = in_bfloat16(model, {p for p, dtype in reader.dtypes.items() if dtype == jnp.bfloat16})
    shapes = layout(model, mesh)
    with cluster.together():
        require_memory(f"the weights of {source.directory}", shapes)
    initial = InitialValues(model, source.config, source.tokenizer.vocab_size, jax.random.key(0))

    def new_values(wanted: dict[Keys, Any]) -> dict[Keys, Any]:
        """Another router than the stored one starts afresh, as does a new adapter."""
        is_new = {p for p in reader.absent if p in router_state or p.endswith("/lora_a")}
        return initial({keys: like for keys, like in wanted.items() if keys[0] in is_new})

    def read_into(buffers: dict[Keys, np.ndarray]) -> None:
        reader.read_into(buffers)
        for keys, values in new_values(by_keys(paths.shapes(shapes))).items():
            buffers[keys][...] = values

    paths = LayerPaths(model)
    if mesh.size == 1 and mesh.devices.flat[0].platform == "cpu":
        return with_arrays(model, paths.fill_on_host(shapes, read_into))
    return with_arrays(
        model, paths.fill(shapes, lambda some: reader.restore(some) | new_values(some))
    )


def as_run(run: Run | str | Path) -> Run:
    """A path stands for its newest checkpoint."""
    return run if isinstance(run, Run) else load(run)


def source_of(
    run: Run | str | Path, step: CheckpointStep = None, settings: Mapping[str, Any] | None = None
) -> Source:
    """A `Run` stands for its weights in memory, and for the settings that it was loaded with."""
    if not isinstance(run, Run):
        return read_source(run_path(run), step, settings)
    source = _in_memory(run).with_settings(settings)
    averages = {bool(config.train.ema_decay) for config in (run.config, source.config)}
    if len(averages) == 1 and (step is None or str(step) == str(run.step)):
        return source
    stored = read_source(stored_run(run), run.step if step is None else step)
    return dataclasses.replace(stored, config=source.config)


def stored_run(run: Run | str | Path) -> Path:
    """The directory, for a function that goes by checkpoints. Edits in memory would be lost."""
    if isinstance(run, Run):
        held = _in_memory(run)
        stored = dataclasses.replace(read_source(run.directory, run.step), config=run.config)
        model = held.abstract_model(run.config)
        if edited := differing(held.weights(model), stored.weights(model, _router_state(model))):
            raise UserError(
                f"{min(edited)} of this run was edited in memory, and this call reads the "
                f"checkpoints of {run.directory}. Store the edit first, with moe.save or moe.fork."
            )
    return run_path(run)


def _in_memory(run: Run) -> Source:
    if type(run.model) is not body(run.config):
        raise UserError("an ensemble, or a run with another model, is not stored. Give one run.")
    return Source(
        directory=run.directory,
        step=run.step,
        record=read_record(run.directory),
        tokenizer=run.tokenizer,
        own_config=run.config,
        config=run.config,
        model=run.model,
    )


@dataclasses.dataclass
class _RouterState:
    """The paths that may differ under another router: all of a router's but its weights."""

    params: set[str]

    def __contains__(self, path: Any) -> bool:
        return "/router/" in path and path not in self.params


def _router_state(model: Model) -> _RouterState:
    return _RouterState(set(layer_variables(model, nnx.Param)))
