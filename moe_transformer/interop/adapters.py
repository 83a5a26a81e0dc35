"""A run's LoRA adapters, in the form that peft loads."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import nnx

from moe_transformer.core.config import Affects, Experiment, affecting
from moe_transformer.core.errors import UserError
from moe_transformer.core.parameters import ADD_ON
from moe_transformer.interop.equivalents import Weights
from moe_transformer.interop.tensors import Place
from moe_transformer.models.by_layer import layer_variables
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.optim.update import frozen_paths
from moe_transformer.runs.checkpoints import base_step
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.source import Source

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MERGE_INSTEAD = "Export without --adapter, which merges them."
Adapters = Mapping[str, tuple[Deferred, Deferred]]
"""By the path of a matrix, its `a` and `b`."""


def adapters_of(source: Source) -> Adapters:
    """It refuses a run whose changes to its base model are not all in these."""
    if not source.config[LoRAConfig].rank:
        raise UserError(f"{source.directory} has no adapters. They come from lora.rank.")
    model = source.abstract_model(source.config)
    arrays, frozen = source.weights(model).deferred(), frozen_paths(source.config, model)
    trained = layer_variables(model, nnx.Param).keys() - frozen
    if others := [path for path in trained if not ADD_ON.search(path)]:
        raise UserError(f"{min(others)} trains too, and is no adapter. {MERGE_INSTEAD}")
    paths = [path.removesuffix("/lora_a") for path in arrays if path.endswith("/lora_a")]
    return {
        p: (arrays[f"{p}/lora_a"], arrays[f"{p}/lora_b"]) for p in paths if not ADD_ON.search(p)
    }


def is_in_memory(place: Place) -> bool:
    """Whether transformers holds a tensor under this name, once it has loaded a model."""
    return not place.form.renamed and "{expert}" not in place.form.name


def published_base(source: Source) -> dict[str, Any]:
    """Returns the imported model's name and revision, if it is known to be the base model."""
    record, origin = source.record, source.record.origin
    changed = {key for entry in record.history for key in entry.get("changed", ())}
    changed |= Experiment(record.config).differences(source.config).keys()
    is_another = any(not key.startswith("lora.") for key in affecting(Affects.OUTPUTS, changed))
    kinds = [kind for kind, entry in origin.items() if not entry.get("of_unchanged_import")]
    is_only_imported = kinds == ["imported"] and source.model is None
    if is_another or not is_only_imported or base_step(source.directory, source.step):
        return {}
    if "left_out" in (
        imported := origin["imported"]
    ):  # Beside towers, its modules have other names.
        return {}
    return {"base_model_name_or_path": imported["source"], "revision": imported["revision"]}


def for_peft(
    adapters: Adapters, places: Sequence[Place], lora: LoRAConfig
) -> tuple[dict[str, Any], Weights]:
    """Returns the fields of adapter_config.json, and the tensors."""
    adapted = [place for place in places if adapters.keys() & place.parts]
    if tables := [path for path in adapters if path.startswith("symbols/")]:
        raise UserError(f"the adapter of {tables[0]} has no place in peft. {MERGE_INSTEAD}")
    # peft wraps a module once for each of its parameters, the last one outermost.
    wrappers_left = collections.Counter(map(_module, adapted))
    tensors, ranks = dict[str, Deferred](), dict[str, int]()
    modules, parameters = list[str](), list[str]()
    for place in sorted(adapted, key=lambda place: place.name.endswith("down_proj")):
        wrappers_left[module := _module(place)] -= 1
        name = f"base_model.model.{module}{'.base_layer' * wrappers_left[module]}"
        rank = lora.rank * len(adapters.keys() & place.parts)
        tensors[f"{name}.lora_A.weight"] = _joined_a(adapters, place, rank)
        tensors[f"{name}.lora_B.weight"] = _joined_b(adapters, place, rank)
        is_linear = len(place.shape) == 2 and "/router/" not in min(place.parts)
        (modules if is_linear else parameters).append(target := module if is_linear else place.name)
        if rank != lora.rank:
            ranks[re.escape(target)] = rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.scale * lora.rank,
        "rank_pattern": ranks,
        "alpha_pattern": {pattern: lora.scale * rank for pattern, rank in ranks.items()},
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
    }
    return config, tensors


def _module(place: Place) -> str:
    return place.name.rpartition(".")[0]


def _joined_a(adapters: Adapters, place: Place, rank: int) -> Deferred:
    """`[experts * rank, in]`. The adapters of a tensor's matrices take turns along the rank."""
    halves = [adapters[path][0] for path in place.parts if path in adapters]
    *experts, inputs, _ = halves[0].shape

    def read() -> np.ndarray:
        return np.concatenate([a.read() for a in halves], -1, dtype="f").mT.reshape(-1, inputs)

    return Deferred((math.prod(experts) * rank, inputs), np.dtype("f"), read)


def _joined_b(adapters: Adapters, place: Place, rank: int) -> Deferred:
    """`[out, rank * experts]`. Each adapter's part of the rank reaches only its own outputs."""
    shapes = {p: (*part.shape[:-2], rank, part.shape[-1]) for p, part in place.parts.items()}
    parts = {path: np.broadcast_to(np.float32(0), shape) for path, shape in shapes.items()}
    joined = dataclasses.replace(
        place, parts=parts, form=dataclasses.replace(place.form, transposed=True)
    )
    *experts, outputs, _ = joined.shape

    def read() -> np.ndarray:
        tensor, start = np.zeros(joined.shape, "f"), 0
        for path in (path for path in parts if path in adapters):
            padded, b = np.zeros(shapes[path], "f"), adapters[path][1].read()
            padded[..., start : (start := start + b.shape[-2]), :] = b
            theirs, ours = joined.views(tensor, path, padded)
            theirs[...] = ours
        return np.moveaxis(tensor.reshape(-1, outputs, rank), 0, -1).reshape(outputs, -1)

    return Deferred((outputs, rank * math.prod(experts)), np.dtype("f"), read)
