"""Starts some of a new run's arrays from those of other runs."""

import logging
import re
from collections.abc import Iterable, Mapping

import jax
from flax import nnx
from jax.sharding import Mesh

from moe_transformer.core.config import Affects, Experiment, affecting
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import variables
from moe_transformer.core.sharding import mesh_text
from moe_transformer.data import Tokenizer
from moe_transformer.distributed import cluster
from moe_transformer.models import Model
from moe_transformer.models.rules import RulesConfig
from moe_transformer.runs import Run
from moe_transformer.runs.plug_ins import naming_missing
from moe_transformer.runs.record import TOKENIZER_FOLDER, read_record
from moe_transformer.runs.run import load_unstacked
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


def warm_start(config: Experiment, model: Model, mesh: Mesh) -> None:
    """Changes `model` in place, and says what came from where. An adapter not taken is merged."""
    ours, loaded = variables(model), set[str]()
    renames = config[RulesConfig].patterns("rename", ours)
    for source, paths in _sources(config, model).items():
        folder, step = run_and_step(source)
        run = load_unstacked(folder, step, None, mesh_text(mesh.shape))
        theirs, taken, faults = variables(run.model), {}, []
        for path in paths:
            name = _renamed(config, path, renames.get(path))
            if name not in theirs:
                faults.append(f"{path} (there is no {name})")
            elif theirs[name].shape != ours[path].shape:
                faults.append(f"{path} (it is {ours[path].shape}, and there {theirs[name].shape})")
            else:
                taken[path] = name
        if not taken:
            raise UserError(f"rules.warm_start can load nothing from {source}:{_listed(faults)}")
        used = set(taken.values())
        for path, name in taken.items():
            value, adapter = theirs[name][...], {f"{name}/lora_a", f"{name}/lora_b"}
            if adapter <= theirs.keys() - used:
                value += theirs[f"{name}/lora_a"][...] @ theirs[f"{name}/lora_b"][...]
                used |= adapter
            _store(value, ours[path])
        if cluster.is_leader():
            _report(run, taken, used, faults)
        loaded |= taken.keys()
    if loaded and (fresh := sorted(ours.keys() - loaded)) and cluster.is_leader():
        _log.info(f"started afresh:{_listed(fresh)}")


def _report(run: Run, taken: Mapping[str, str], used: set[str], faults: list[str]) -> None:
    shown = (path if path == name else f"{path} (from {name})" for path, name in taken.items())
    _log.info(f"loaded from step {run.step} of {run.directory}:{_listed(shown)}")
    if faults:
        _log.warning(f"not loaded from {run.directory}:{_listed(faults)}")
    if unused := sorted(variables(run.model).keys() - used):
        _log.info(f"left unused in {run.directory}:{_listed(unused)}")


def _sources(config: Experiment, model: Model) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for path, source in config[RulesConfig].values("warm_start", variables(model)).items():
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


def _store(value: jax.Array, target: nnx.Variable) -> None:
    """What the layer reads is the same, whichever way each run stores it."""
    old, multiplier = target.get_raw_value(), target.get_metadata().get("multiplier", 1)
    value = value if multiplier == 1 else value / multiplier
    target.set_value(jax.device_put(value.astype(old.dtype).copy(), old.sharding))


def _listed(items: Iterable[str]) -> str:
    return "".join(f"\n  {item}" for item in items)
