"""Starts some of a new run's arrays from those of other runs."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from moe_transformer.core.config import Affects, Experiment, affecting
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import Arrays, is_packed
from moe_transformer.core.weights import format_of
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.models import Model
from moe_transformer.models.by_layer import Keys, LayerPaths, layer_variables
from moe_transformer.models.rules import RulesConfig, unquantized
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import TOKENIZER_FOLDER, read_record
from moe_transformer.runs.recovery import newest_readable
from moe_transformer.runs.source import Source, read_source
from moe_transformer.runs.weights import WeightReader
from moe_transformer.storage.paths import run_path

_log = logging.getLogger(__name__)


def inherited_tokenizer(config: Experiment, model: Model) -> Tokenizer | None:
    """Checks that each source exists. An embedding is of use only with its own tokenizer.

    Only the leader calls it, so it must not wait for the other processes.
    """
    found = None
    for source, paths in _sources(config, model).items():
        record = read_record(folder := run_path(run_and_step(source)[0]))
        with naming_missing(folder, record):
            theirs = Experiment(record.config)
        if any(path.startswith("symbols/") for path in paths):
            differences = theirs.differences(config)
            if changed := affecting(Affects.TOKENIZER, differences):
                key = min(changed)
                raise UserError(
                    f"rules.warm_start takes the embeddings of {source}, which has another "
                    f"tokenizer. Set {key}={differences[key][0]}, or leave them out by "
                    "rules.warm_start.symbols=none."
                )
            found = Tokenizer.load(folder / TOKENIZER_FOLDER)
    return found


def warm_start(config: Experiment, model: Model, weights: Arrays) -> Arrays:
    """Consumes an abstract model's first weights, and returns them with the other runs' in place.

    It says what came from where. An adapter that is not taken is merged into its matrix.
    """
    loaded: set[str] = set()
    for text, paths in _sources(config, model).items():
        folder, step = run_and_step(text)
        source = read_source(run_path(folder), step)
        is_quantized = any(map(is_packed, layer_variables(model).values()))
        theirs = source.abstract_model(
            source.config if is_quantized else unquantized(source.config)
        )
        names, faults = _match(config, layer_variables(model), layer_variables(theirs), paths)
        if not names:
            raise UserError(f"rules.warm_start can load nothing from {text}:{_listed(faults)}")
        adapters = {f"{name}/lora_{half}" for name in names.values() for half in "ab"}
        source, reader = _opened(source, theirs, adapters - set(names.values()), step is None)
        weights = LayerPaths(model).fill(weights, _taker(reader, model, theirs, names))
        if cluster.is_leader():
            unused = layer_variables(theirs).keys() - names.values() - adapters
            _report(source, names, unused, faults)
        loaded |= names.keys()
    if loaded and (fresh := sorted(layer_variables(model).keys() - loaded)) and cluster.is_leader():
        _log.info(f"started afresh:{_listed(fresh)}")
    return weights


def _opened(
    source: Source, model: Model, merge: set[str], may_go_back: bool
) -> tuple[Source, WeightReader]:
    """Returns the source with its weights. If no step was named, a damaged one is passed over."""

    def at(step: int) -> tuple[Source, WeightReader]:
        earlier = dataclasses.replace(source, step=step)
        return earlier, earlier.weights(model, merge=merge)

    return newest_readable(source.directory, source.step, at)[1] if may_go_back else at(source.step)


def _match(
    config: Experiment, ours: Mapping[str, Any], theirs: Mapping[str, Any], paths: Iterable[str]
) -> tuple[dict[str, str], list[str]]:
    """Returns the source's name for each path that fits, and a reason for each that does not."""
    renames, names, faults = config[RulesConfig].patterns("rename", ours), {}, []
    for path in paths:
        name = _renamed(config, path, renames.get(path))
        if name not in theirs:
            faults.append(f"{path} (there is no {name})")
        elif theirs[name].shape != ours[path].shape:
            faults.append(f"{path} (it is {ours[path].shape}, and there {theirs[name].shape})")
        elif _packing(theirs[name]) != _packing(ours[path]):
            raise UserError(
                f"rules.warm_start does not convert {path} to or from a quantised format in a "
                "quantised run. Start a run of floats, and use moe quantize on it."
            )
        else:
            names[path] = name
    return names, faults


def _packing(variable: Any) -> str | None:
    return format_of(variable.get_raw_value()) if is_packed(variable) else None


def _taker(reader: WeightReader, model: Model, theirs: Model, names: Mapping[str, str]) -> Any:
    """Returns a reader for `LayerPaths.fill`. What a layer reads is the same as in the source,
    whichever way each run stores it."""
    our_multipliers, their_multipliers = _multipliers(model), _multipliers(theirs)

    def take(shapes: dict[Keys, Any]) -> dict[Keys, jax.Array]:
        wanted = {path: like for (path,), like in shapes.items() if path in names}
        stored = reader.restore(
            {(names[p],): like.update(dtype=reader.dtypes[names[p]]) for p, like in wanted.items()}
        )
        taken: dict[Keys, jax.Array] = {}
        for path, like in wanted.items():
            array = stored[(names[path],)]
            if (ratio := their_multipliers[names[path]] / our_multipliers[path]) != 1:
                array = array.astype(float) * ratio
            taken[(path,)] = jax.device_put(
                array.astype(like.dtype), like.sharding, may_alias=False
            )
        return taken

    return take


def _multipliers(model: Model) -> dict[str, float]:
    return {p: v.get_metadata().get("multiplier", 1) for p, v in layer_variables(model).items()}


def _report(source: Source, names: Mapping[str, str], unused: set[str], faults: list[str]) -> None:
    shown = (path if path == name else f"{path} (from {name})" for path, name in names.items())
    _log.info(f"loaded from step {source.step} of {source.directory}:{_listed(shown)}")
    if faults:
        _log.warning(f"not loaded from {source.directory}:{_listed(faults)}")
    if unused:
        _log.info(f"left unused in {source.directory}:{_listed(sorted(unused))}")


def _sources(config: Experiment, model: Model) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for path, source in config[RulesConfig].values("warm_start", layer_variables(model)).items():
        if source.lower() != "none":
            sources.setdefault(source, []).append(path)
    return sources


def run_and_step(source: str) -> tuple[str, str | None]:
    found = re.fullmatch(r"(.+)@(\d+|best)", source)
    return (found[1], found[2]) if found else (source, None)


def _renamed(config: Experiment, path: str, pattern: str | None) -> str:
    try:
        return re.sub(pattern, config[RulesConfig].rename[pattern], path) if pattern else path
    except (re.error, IndexError) as error:
        raise UserError(f"rules.rename.{pattern} has a replacement that fails: {error}.") from None


def _listed(items: Iterable[str]) -> str:
    return "".join(f"\n  {item}" for item in items)
