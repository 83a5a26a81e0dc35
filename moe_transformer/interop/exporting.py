"""`moe export-hf`."""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError, suggest
from moe_transformer.data import ChatTemplate, Tokenizer
from moe_transformer.data.tokenizers.hub import CONFIG_FILE
from moe_transformer.interop import adapters, serving, tokenizer_files
from moe_transformer.interop.describing import REFUSAL, describe
from moe_transformer.interop.equivalents import Weights, exportable
from moe_transformer.interop.family import Family
from moe_transformer.interop.files import DTYPES, write_json, write_tensors
from moe_transformer.interop.importing import KEPT_FIELDS
from moe_transformer.interop.room import require_room, total_bytes
from moe_transformer.interop.tensors import EMBEDDING, TRAINED_K, Place, places
from moe_transformer.interop.vocabularies import as_hugging_face
from moe_transformer.models import Model, abstract_model
from moe_transformer.models.lora import LoRAConfig
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import new_folder, require_vacant
from moe_transformer.runs.run import Run, source_of
from moe_transformer.runs.source import CheckpointStep, Source

_log = logging.getLogger(__name__)
_README = "README.md"


class _Converted(NamedTuple):
    """A run as the model of a family, with any adapters merged."""

    model: Model
    family: Family
    keys: dict[str, Any]
    """Those of config.json."""
    weights: Weights
    rewritten: set[str]
    """The paths whose weights are not the run's own."""
    files: dict[str, str]
    """The tokenizer's, and any README.md."""


def export_hf(
    run_dir: Run | str | Path,
    out: str | Path,
    *,
    step: CheckpointStep = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    shard_bytes: int = 5 * 10**9,
    adapter: bool = False,
) -> None:
    """Writes the run, as `load` would give it, to a new folder that transformers can load.

    `dtype` is by default that of the imported model if every weight is still exact in it, and else
    float32. With `adapter`, it writes only the LoRA adapters, for peft.
    """
    if "://" in os.fspath(out):
        raise UserError(f"--out {out}: an export goes to a local folder.")
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"--dtype {dtype} is not known. {suggest(dtype, DTYPES)}")
    if shard_bytes < 1:
        raise UserError(f"--shard-bytes {shard_bytes}: use 1 or more.")
    require_vacant(out := Path(out))
    source = source_of(run_dir, step, settings)
    if adapter:
        _write_adapters(source, out, dtype or "float32")
    else:
        _write_model(source, out, dtype, shard_bytes)


def _write_model(source: Source, out: Path, dtype: str | None, shard_bytes: int) -> None:
    model, family, keys, weights, _, files = _converted(source)
    imported = source.record.origin.get("imported", {})
    was = imported.get("tensors", {}) if imported.get("model_type") == family.model_type else {}
    wanted = places(family, model, keys["vocab_size"], lambda place: place.form.name in was)
    usual = imported.get("dtype", "float32")
    dtypes = {place.name: dtype or was.get(place.form.name, usual) for place in wanted}
    if not (dtype or _is_lossless(wanted, weights, dtypes)):
        dtypes = dict.fromkeys(dtypes, "float32")
    tensors, dtype = _tensors(wanted, weights, dtypes), dtypes[EMBEDDING]
    require_room(weights, {out: total_bytes(tensors)})
    with new_folder(out) as folder:
        write_tensors(folder, tensors, shard_bytes)
        _write_files(folder, files)
        write_json(folder / CONFIG_FILE, keys | {"dtype": dtype, "torch_dtype": dtype})
    _log.info(
        f"step {source.step} of {source.directory} is in {out}, as {family.model_type} in {dtype}"
    )


def _write_adapters(source: Source, out: Path, dtype: str) -> None:
    halves = adapters.adapters_of(source)
    model, family, keys, _, rewritten, files = _converted(source)
    if changed := rewritten & halves.keys():
        raise UserError(
            f"{min(changed)} changes to fit {family.model_type}, so its adapter would not fit. "
            f"{adapters.MERGE_INSTEAD}"
        )
    wanted = places(family, model, keys["vocab_size"], adapters.is_in_memory)
    fields, tensors = adapters.for_peft(halves, wanted, source.config[LoRAConfig])
    tensors = {name: tensor.map(np.asarray, DTYPES[dtype]) for name, tensor in tensors.items()}
    base = adapters.published_base(source)
    with new_folder(out) as folder:
        write_tensors(folder, tensors, total_bytes(tensors) + 1, adapters.WEIGHTS_FILE)
        _write_files(folder, files)
        write_json(folder / adapters.CONFIG_FILE, fields | base)
    own_base = "what moe export-hf --set lora.rank=0 writes of this run"
    _log.info(
        f"the adapters of step {source.step} of {source.directory} are in {out}. Their base model "
        f"is {base.get('base_model_name_or_path', own_base)}"
    )


def _converted(source: Source) -> _Converted:
    record, own = source.record, source.tokenizer
    config, tasks = source.config.override({"train.objective": "likelihood"}), record.model_tasks()
    model, tokenizer = abstract_model(config, own.vocab_size, tasks), as_hugging_face(own)
    if not model.causal:
        raise UserError(f"{REFUSAL} its {config.model.name} is not causal.")
    if config.model.parametrization != "standard":
        raise UserError(f"{REFUSAL} model.parametrization is {config.model.parametrization}.")
    config, stored = dataclasses.replace(source, config=config).merged()
    weights = dict(stored)
    imported = record.origin.get("imported", {})
    known = {
        "vocab_size": tokenizer.vocab_size,
        "pad_token_id": None,
        "bos_token_id": next(iter(tokenizer.start_ids), None),
        "eos_token_id": tokenizer.end_id,
        **{field: imported[field] for field in (*KEPT_FIELDS, "model_type") if field in imported},
    }
    longest = max(known.get("max_position_embeddings") or 0, config.train.seq_len)
    trained_ks = [float(k.read()) for path, k in weights.items() if path.endswith(TRAINED_K)]
    known["max_position_embeddings"] = longest
    describing = functools.partial(describe, known=known, trained_ks=trained_ks)
    try:
        family, keys = describing(config)
    except UserError:
        family, keys = describing(config := exportable(config, weights))
    keeps_family = imported.get("model_type") == family.model_type
    if not keeps_family:
        config, family, keys = serving.portable(config, weights, tokenizer, describing)
    if keeps_family and record.problem is None:
        files = tokenizer_files.original_files(tokenizer)
    else:
        ends = ChatTemplate(tokenizer).turn_end_ids()
        keys["eos_token_id"] = [*ends] if len(ends) > 1 else ends[0]
        is_chat = record.problem == "chat"
        files = tokenizer_files.trained_files(tokenizer, keys, learned_chats=is_chat)
    notes = [_prompt_format(tokenizer)] if any(task.inputs for task in tasks) else []
    if ignored := serving.ignored_by_vllm(keys):
        notes.append(_vllm_note(family.model_type, ignored))
    files = {**files, **({_README: "\n".join(notes)} if notes else {})}
    rewritten = {path for path in stored if weights.get(path) is not stored[path]}
    model = abstract_model(config, own.vocab_size, tasks)
    return _Converted(model, family, keys, weights, rewritten, files)


def _write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    if _README in files:
        _log.warning("%s", files[_README])


def _prompt_format(tokenizer: Tokenizer) -> str:
    end = [tokenizer.end_id]
    start = [i for i in tokenizer.start_ids if i not in end]
    return (
        f"This model was trained on pairs, with the end token (id {end[0]}) between an input and "
        "its answer. The tokenizer does not add that. Build each prompt as:\n\n"
        f"    {start} + tokenizer(text, add_special_tokens=False).input_ids + {end}\n\n"
        "The answer follows, encoded on its own in the same way, and ends with the end token.\n"
    )


def _vllm_note(model_type: str, ignored: Mapping[str, Any]) -> str:
    entries = ", ".join(f"{key}={json.dumps(value)}" for key, value in ignored.items())
    return (
        f"vLLM's own code for {model_type} ignores {entries}, and would compute another model. "
        "Run this one in transformers.\n"
    )


def _is_lossless(wanted: Sequence[Place], weights: Weights, dtypes: Mapping[str, str]) -> bool:
    def is_exact(array: np.ndarray, dtype: str) -> bool:
        with np.errstate(over="ignore"):
            return all(
                np.array_equal(a.astype(DTYPES[dtype]), a) for a in np.array_split(array, 16)
            )

    each = {path: dtypes[place.name] for place in wanted for path in place.parts if path in weights}
    doubtful = (p for p, name in each.items() if name not in ("float32", weights[p].dtype.name))
    return all(is_exact(weights[path].read(), each[path]) for path in doubtful)


def _tensors(wanted: Sequence[Place], weights: Weights, dtypes: Mapping[str, str]) -> Weights:
    held: dict[str, np.ndarray] = {}  # An array of experts serves a tensor for each.

    def read(place: Place, dtype: np.dtype) -> np.ndarray:
        tensor = np.zeros(place.shape, dtype)
        for path in (path for path in place.parts if path in weights):
            if path not in held:
                held.clear()
                held[path] = weights[path].read()
            theirs, ours = place.views(tensor, path, held[path])
            with np.errstate(over="ignore"):
                theirs[...] = ours
            del ours
        return tensor

    kinds = {place.name: np.dtype(DTYPES[dtypes[place.name]]) for place in wanted}
    return {
        p.name: Deferred(p.shape, kinds[p.name], functools.partial(read, p, kinds[p.name]))
        for p in wanted
    }
