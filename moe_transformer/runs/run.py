"""Loads a trained model from its run directory alone."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx
from jax.sharding import Mesh

from moe_transformer.config import Experiment, flatten
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.distributed.memory import require_memory
from moe_transformer.errors import UserError
from moe_transformer.kernels.choices import remember_faults
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.layer_paths import LayerPaths
from moe_transformer.models.model import body, choose_kernels, initial_arrays
from moe_transformer.models.stack import stack_repeats, unstack_repeats
from moe_transformer.parameters import Weight, arrays, layout, variables, with_arrays
from moe_transformer.runs.checkpoints import saved_steps
from moe_transformer.runs.early_stopping import EarlyStopping
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.record import Record, read_record
from moe_transformer.runs.recovery import newest_readable
from moe_transformer.runs.weights import StoredWeights
from moe_transformer.sharding import make_mesh

TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_SETTINGS = frozenset({"data.tokenizer", "data.vocab_size"})
Step = int | str | None
"""A checkpoint's step, "best" for that of the best evaluation, or None for the newest."""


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
        return os.fspath(self.directory)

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


def read_run(
    run_dir: Path, step: Step, settings: Mapping[str, Any] | None
) -> tuple[Record, Experiment, int, Tokenizer]:
    """All that `load` needs but the weights."""
    with cluster.together():
        record = read_record(run_dir)
        stored = Experiment(record.config)
    config = stored.override(settings or {})
    if changed := TOKENIZER_SETTINGS.intersection(stored.differences(config)):
        raise UserError(f"{min(changed)} cannot change: a run keeps the tokenizer that it learned.")
    steps = cluster.from_leader(saved_steps(run_dir))  # A live run may save between two looks.
    if not steps:
        raise UserError(f"{run_dir} has no checkpoint yet.")
    hint = ""
    if step == "best":
        step = cluster.from_leader(EarlyStopping.read(run_dir, config.train, steps[-1]).best())
        if step is None:
            raise UserError(f"{run_dir} has no evaluation yet, so no step is the best.")
        hint = " That step was the best: train.keep_best=true would have kept it."
    step = steps[-1] if step is None else saved_step(run_dir, step, steps, hint)
    with cluster.together():
        tokenizer = Tokenizer.load(run_dir / TOKENIZER_FOLDER)
    return record, config, step, tokenizer


def saved_step(run_dir: Path, step: int | str, steps: list[int], hint: str = "") -> int:
    """`step` as a number, if it is one of the saved `steps`."""
    if str(step) not in map(str, steps):
        raise UserError(
            f"{run_dir} has no checkpoint of step {step}. It has: {str(steps)[1:-1]}.{hint}"
        )
    return int(step)


def load(
    run_dir: Run | str | Path,
    *,
    step: Step = None,
    settings: Mapping[str, Any] | None = None,
    mesh: str | None = None,
) -> Run:
    """The run at `step`, by default its newest. `settings` may change what no weight depends on."""
    run = load_unstacked(*as_stored(run_dir, step, settings), mesh)
    model = stack_repeats(jax.eval_shape(lambda: run.model))
    weights = LayerPaths(model).stack(arrays(run.model))
    return dataclasses.replace(run, model=with_arrays(model, weights))


def as_run(run: Run | str | Path) -> Run:
    """A path stands for its newest checkpoint."""
    return run if isinstance(run, Run) else load(run)


def as_stored(
    run: Run | str | Path, step: Step, settings: Mapping[str, Any] | None = None
) -> tuple[Path, Step, Mapping[str, Any] | None]:
    """The directory, the step and the settings. A run stands for those that it was loaded with."""
    if not isinstance(run, Run):
        return run_path(run), step, settings
    if type(run._model) is not body(run.config):
        raise UserError("an ensemble, or a run with another model, is not stored. Give one run.")
    changes = Experiment(read_record(run.directory).config).differences(run.config)
    sections, loaded = run.config.to_dict(), dict[str, Any]()
    for section, field, *_ in (key.split(".") for key in changes):
        value = sections[section][field]  # As JSON, a mapping replaces the stored one.
        loaded[f"{section}.{field}"] = json.dumps(value) if isinstance(value, dict) else value
    return run.directory, run.step if step is None else step, loaded | dict(settings or {})


@dataclasses.dataclass
class _RouterState:
    """The paths that may differ under another router: all of a router's but its weights."""

    params: set[str]

    def __contains__(self, path: Any) -> bool:
        return "/router/" in path and path not in self.params


def load_unstacked(
    run_dir: Path, step: Step, settings: Mapping[str, Any] | None, mesh: str | None
) -> Run:
    """As `load`, with an array for each path of the checkpoint."""
    is_newest = step is None
    record, config, step, tokenizer = read_run(run_dir, step, settings)
    devices = make_mesh(mesh)
    cluster.require_same(
        {"--step": step, "--mesh": dict(devices.shape), **flatten(config.to_dict())}
    )
    model = abstract_model(config, tokenizer.vocab_size, record.model_tasks())
    remember_faults(record.kernels)
    replaceable = _RouterState(set(arrays(model, nnx.Param)))
    with jax.set_mesh(devices):
        choose_kernels(model, config.model.dtype)

    def read(step: int) -> Any:
        """A matrix that is stored in bfloat16 stays so."""
        stored = StoredWeights(run_dir, step, config, places := layout(model, devices), replaceable)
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
