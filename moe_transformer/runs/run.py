"""Loads a trained model from its run directory alone."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx
from jax.sharding import Mesh

from moe_transformer.core.config import Experiment, flatten
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import (
    Weight,
    arrays,
    layout,
    placeholders,
    variables,
    with_arrays,
)
from moe_transformer.core.sharding import make_mesh
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.kernels.choices import remember_faults
from moe_transformer.models import Model
from moe_transformer.models.layer_paths import LayerPaths
from moe_transformer.models.model import body, choose_kernels, initial_arrays
from moe_transformer.models.stack import stack_repeats, unstack_repeats
from moe_transformer.runs.record import read_record
from moe_transformer.runs.recovery import newest_readable
from moe_transformer.runs.source import Source, Step, read_source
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

    if TYPE_CHECKING:
        _model: Model = dataclasses.field(init=False)
        """For the package's own use: `model` as it is held, stacked or not."""


class _ByLayer:
    """`Run.model`. The first read gives each repeated layer a module again, which it then keeps.

    So a user can inspect and edit any layer, and until then the weights stay stacked.
    """

    def __get__(self, run: Run | None, _: Any) -> Model:
        if run is None:
            return self  # type: ignore[return-value]
        self.__set__(run, unstack_repeats(run._model))
        return run._model

    def __set__(self, run: Run, model: Model) -> None:
        vars(run)["_model"] = model


Run.model = _ByLayer()  # type: ignore[assignment, misc]


def load(
    run_dir: Run | str | Path,
    *,
    step: Step = None,
    settings: Mapping[str, Any] | None = None,
    mesh: str | None = None,
) -> Run:
    """The run at `step`, by default its newest. `settings` may change what no weight depends on."""
    run = load_unstacked(run_dir, step, settings, mesh)
    model = stack_repeats(jax.eval_shape(lambda: run.model))
    weights = LayerPaths(model).stack(arrays(run.model))
    return dataclasses.replace(run, model=with_arrays(model, weights))


def as_run(run: Run | str | Path) -> Run:
    """A path stands for its newest checkpoint."""
    return run if isinstance(run, Run) else load(run)


def source_of(
    run: Run | str | Path, step: Step = None, settings: Mapping[str, Any] | None = None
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
        forms = placeholders(held.abstract_model(run.config))
        if edited := differing(held.weights(forms), stored.weights(forms, _RouterState(set()))):
            raise UserError(
                f"{min(edited)} of this run was edited in memory, and this call reads the "
                f"checkpoints of {run.directory}. Store the edit first, with moe.fork."
            )
    return run_path(run)


def _in_memory(run: Run) -> Source:
    if type(run._model) is not body(run.config):
        raise UserError("an ensemble, or a run with another model, is not stored. Give one run.")
    return Source(
        directory=run.directory,
        step=run.step,
        record=read_record(run.directory),
        tokenizer=run.tokenizer,
        own_config=run.config,
        config=run.config,
        model=run._model,
    )


@dataclasses.dataclass
class _RouterState:
    """The paths that may differ under another router: all of a router's but its weights."""

    params: set[str]

    def __contains__(self, path: Any) -> bool:
        return "/router/" in path and path not in self.params


def load_unstacked(
    run_dir: Run | str | Path, step: Step, settings: Mapping[str, Any] | None, mesh: str | None
) -> Run:
    """As `load`, with an array for each path of the checkpoint."""
    source = source_of(run_dir, step, settings)
    is_newest = step is None and not isinstance(run_dir, Run)
    run_dir, step, config, tokenizer = (
        source.directory,
        source.step,
        source.config,
        source.tokenizer,
    )
    devices = make_mesh(mesh)
    cluster.require_same(
        {"--step": step, "--mesh": dict(devices.shape), **flatten(config.to_dict())}
    )
    model = source.abstract_model(config)
    remember_faults(source.record.kernels)
    replaceable = _RouterState(set(arrays(model, nnx.Param)))
    with jax.set_mesh(devices):
        choose_kernels(model, config.model.dtype)

    def read(step: int) -> Any:
        """A matrix that is stored in bfloat16 stays so."""
        places = layout(model, devices)
        stored = dataclasses.replace(source, step=step).weights(dict(places), replaceable)
        for path in variables(model, Weight):
            if stored.dtypes[path] == jax.numpy.bfloat16:
                places[path] = places[path].update(dtype=stored.dtypes[path])
        with cluster.together():
            require_memory(f"the weights of {run_dir}", places)
        weights = stored.restore(places)
        if fresh := [path for path in stored.absent if path in replaceable]:
            with jax.set_mesh(devices):
                values = initial_arrays(
                    model, config, tokenizer.vocab_size, jax.random.key(0), only=fresh
                )
            weights |= {path: jax.device_put(values[path], places[path].sharding) for path in fresh}
        return weights

    step, weights = newest_readable(run_dir, step, read) if is_newest else (step, read(step))
    model = with_arrays(model, weights)
    return Run(
        directory=run_dir, step=step, config=config, tokenizer=tokenizer, model=model, mesh=devices
    )
