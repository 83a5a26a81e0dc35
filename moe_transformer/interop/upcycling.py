"""`moe upcycle`: each expert starts as a copy of a dense layer."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from moe_transformer.core.config import Experiment, flatten, section_name
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import with_arrays
from moe_transformer.core.progress import progress
from moe_transformer.core.sharding import make_mesh
from moe_transformer.interop.inheritance import inherit, module_at, renamed
from moe_transformer.interop.probe import require_same_outputs
from moe_transformer.interop.room import require_room, total_bytes
from moe_transformer.interop.settings import decides_outputs, spell_layers
from moe_transformer.layers.ffn import UnitsConfig
from moe_transformer.layers.moe.layer import MoE
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.by_layer import layer_modules, placeholders
from moe_transformer.models.layer_string import Blocks, LayerSpec, parse
from moe_transformer.models.lora import LoRAConfig, without_adapters
from moe_transformer.models.model import body, resolve
from moe_transformer.models.switches import require_switches
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.record import environment
from moe_transformer.runs.run import Run, source_of
from moe_transformer.runs.source import CheckpointStep
from moe_transformer.storage.paths import run_path
from moe_transformer.training.trainer import Trainer

_log = logging.getLogger(__name__)
_LAYER_STRINGS = "model.layers", "model.encoder_layers"
_INHERITED = {"hidden_size": "hidden_sizes", **{name: name for name in UnitsConfig.model_fields}}
"""What an expert takes from the `ffn` section, and its name in `moe`."""


def upcycle(
    run_dir: Run | str | Path,
    out: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    step: CheckpointStep = None,
) -> None:
    """Makes a run at step 0 that has `moe` for each `ffn` of a dense run, and the same outputs.

    `settings` give the experts and the router. With `model.layers`, they choose the layers too.
    """
    require_vacant(out := run_path(out))
    origin = source_of(run_dir, step)
    run_dir, step, record, tokenizer = (
        origin.directory,
        origin.step,
        origin.record,
        origin.tokenizer,
    )
    vocab_size, tasks = tokenizer.vocab_size, record.model_tasks()
    before, stored = origin.merged()
    dense = abstract_model(before, vocab_size, tasks)
    if any(isinstance(layer, MoE) for _, layer in nnx.iter_modules(dense)):
        raise UserError(f"{run_dir} already has moe layers, and only a dense run can be upcycled.")
    config = _sparse_config(before, settings or {})
    # A trainer checks the rules, one of which may name a layer that is gone.
    sparse = Trainer(config, vocab_size, make_mesh("data=1"), tasks).abstract_model
    if config[LoRAConfig].rank:  # Training adds the adapters.
        sparse = abstract_model(without_adapters(config), vocab_size, tasks)
    sources = renamed(sparse, dense)
    layers = {new: old for new, old in sources.items() if isinstance(module_at(sparse, new), MoE)}
    if not layers:
        raise UserError(f"no ffn layer of {run_dir} becomes moe in {config.model.layers}.")
    if any(module_at(sparse, path).config.latent_size for path in layers):
        raise UserError("experts of a moe.latent_size cannot hold a dense layer. Leave it out.")
    for source in layers.values():
        if module_at(dense, source).w_in.get_value().ndim > 2:
            raise UserError(f"{source} has ffn.blocks or ffn.tasks, which an expert cannot hold.")
    weights = inherit(sparse, without_adapters(config), vocab_size, stored, sources)
    require_room(weights, {out: total_bytes(weights)})
    for path, source in progress("comparing outputs", "layers", layers.items()):
        pair = _read(dense, source, stored), _read(sparse, path, weights)
        require_same_outputs(*pair, path, config)
        for array in jax.tree.leaves(pair):  # Flax's modules would wait for the cycle collector.
            array.delete()
    if any(module_at(sparse, path).config.k == 1 for path in layers):
        _log.warning("at moe.k=1 every gate is 1, so only the balance losses train the routers.")
    if any(module_at(dense, source).config.dropout for source in layers.values()):
        _log.warning("ffn.dropout does not carry over: experts have no dropout.")
    fields = {
        "config": config.to_dict(),
        "history": [{"step": 0, **environment(), "changed": before.differences(config)}],
        "origin": record.derived("upcycled", run_dir, step=step),
    }
    create_run(out, record.model_copy(update=fields), tokenizer, weights)
    _log.info(f"step {step} of {run_dir} is step 0 of {out}, with experts in {len(layers)} layers")


def _read(model: Model, path: str, weights: Mapping[str, Deferred]) -> Any:
    """The layer at `path`, with its arrays on the device."""
    layer, values = layer_modules(model)[path], {}
    for name, like in placeholders(layer).items():
        own = weights[f"{path}/{name}"]
        dtype = own.dtype if own.dtype == jnp.bfloat16 and like.ndim > 1 else like.dtype
        values[name] = jax.device_put(own.read().astype(dtype, copy=False)).block_until_ready()
    return with_arrays(layer, values)


def _sparse_config(dense: Experiment, settings: Mapping[str, Any]) -> Experiment:
    old = flatten(dense.including(["model", "ffn"]).to_dict())
    strings = [key for key in _LAYER_STRINGS if old[key]]
    implied = {f"moe.{ours}": old[f"ffn.{theirs}"] for theirs, ours in _INHERITED.items()}
    implied |= {key: spell_layers(_converted(parse(old[key]))) for key in strings}
    config = dense.override(implied | flatten(settings, keep_empty=True))
    read = {"model", "data", *map(section_name, body(dense).sections_used(dense))}
    for key, (before, now) in dense.differences(config).items():
        if key in strings and now:
            if _converted(parse(before), bare=True) != _converted(parse(now), bare=True):
                raise UserError(f"{key}={now} must be {before}, with moe in place of some ffn.")
        elif key.split(".")[0] in read and decides_outputs(key):
            raise UserError(
                f"{key} must stay {before}, so that the upcycled run starts with the same loss."
            )
    require_switches(config, inherited=dense.override(implied))
    return resolve(config)


def _converted(blocks: Blocks, *, bare: bool = False) -> Blocks:
    """With `moe` for each `ffn`. If `bare`, no `moe` has settings."""

    def convert(spec: LayerSpec) -> LayerSpec:
        if spec.name not in ("ffn", "moe"):
            return dataclasses.replace(spec, inner=_converted(spec.inner, bare=bare))
        named = [] if bare else [(key.removeprefix("ffn."), value) for key, value in spec.settings]
        return LayerSpec("moe", tuple((_INHERITED[k], v) for k, v in named if k in _INHERITED))

    return tuple(tuple(map(convert, specs)) for specs in blocks)
