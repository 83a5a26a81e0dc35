"""`moe export-hf`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.config import Experiment
from moe_transformer.data import Tokenizer
from moe_transformer.data.hub import CONFIG_FILE
from moe_transformer.errors import UserError, suggest
from moe_transformer.interop.describing import REFUSAL, describe
from moe_transformer.interop.files import DTYPES, write_json, write_tensors
from moe_transformer.interop.importing import KEPT_FIELDS
from moe_transformer.interop.tensors import tensor_views
from moe_transformer.interop.vocabularies import as_hugging_face
from moe_transformer.interop.weights import TRAINED_K, Weights, read_weights
from moe_transformer.models import abstract_model
from moe_transformer.runs.creation import new_folder, require_vacant
from moe_transformer.runs.run import Run, Step, as_stored, read_run

_log = logging.getLogger(__name__)


def export_hf(
    run_dir: Run | str | Path,
    out: str | Path,
    *,
    step: Step = None,
    settings: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes the run, as `load` would give it, to a new folder that transformers can load.

    `dtype` is by default that of the imported model if every weight is still exact in it, and else
    float32.
    """
    if "://" in os.fspath(out):
        raise UserError(f"--out {out}: an export goes to a local folder.")
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"--dtype {dtype} is not known. {suggest(dtype, DTYPES)}")
    if shard_bytes < 1:
        raise UserError(f"--shard-bytes {shard_bytes}: use 1 or more.")
    require_vacant(out := Path(out))
    run_dir, step, settings = as_stored(run_dir, step, settings)
    record, config, step, own = read_run(run_dir, step, settings)
    model, tokenizer = (
        abstract_model(config, own.vocab_size, record.model_tasks()),
        as_hugging_face(own),
    )
    if not model.causal:
        raise UserError(f"{REFUSAL} its {config.model.name} is not causal.")
    if config.model.parametrization != "standard":
        raise UserError(f"{REFUSAL} model.parametrization is {config.model.parametrization}.")
    weights = read_weights(run_dir, step, config, model)
    config = _plain_embeddings(config, weights)
    imported = record.origin.get("imported", {})
    known = {
        "vocab_size": tokenizer.vocab_size,
        "pad_token_id": None,
        "bos_token_id": next(iter(tokenizer.start_ids), None),
        "eos_token_id": tokenizer.end_id,
        **{field: imported[field] for field in KEPT_FIELDS if field in imported},
    }
    longest = max(known.get("max_position_embeddings") or 0, config.train.seq_len)
    trained_ks = [float(k) for path, k in weights.items() if path.endswith(TRAINED_K)]
    family, keys = describe(config, known | {"max_position_embeddings": longest}, trained_ks)
    tensors = tensor_views(family, model, weights, tokenizer.vocab_size)
    dtype = dtype or _lossless(tensors, imported.get("dtype", "float32"))
    with new_folder(out) as folder:
        write_tensors(folder, tensors, dtype, shard_bytes)
        for name, text in tokenizer.files.items():
            (folder / Path(name).name).write_bytes(text.encode())
        write_json(folder / CONFIG_FILE, keys | {"dtype": dtype, "torch_dtype": dtype})
        if any(task.inputs for task in model.tasks):
            (folder / "README.md").write_text(needs := _prompt_format(tokenizer), "utf-8")
            _log.warning("%s", needs)
    _log.info(f"step {step} of {run_dir} is in {out}, as {family.model_type} in {dtype}")


def _prompt_format(tokenizer: Tokenizer) -> str:
    end = [tokenizer.end_id]
    start = [i for i in tokenizer.start_ids if i not in end]
    return (
        f"This model was trained on pairs, with the end token (id {end[0]}) between an input and "
        "its answer. The tokenizer does not add that. Build each prompt as:\n\n"
        f"    {start} + tokenizer(text, add_special_tokens=False).input_ids + {end}\n\n"
        "The answer follows, encoded on its own in the same way, and ends with the end token.\n"
    )


def _plain_embeddings(config: Experiment, weights: Weights) -> Experiment:
    """No family scales its embeddings, so the scale goes into a table of the inputs' own."""
    if not config.model.scale_embeddings or "symbols/embedding" not in weights:
        return config
    table_VxD = weights["symbols/embedding"]
    weights.setdefault("symbols/unembedding", table_VxD)
    weights["symbols/embedding"] = table_VxD * np.float32(config.model.hidden_size**0.5)
    return config.override({"model.scale_embeddings": False, "model.tie_embeddings": False})


def _lossless(tensors: Mapping[str, np.ndarray], dtype: str) -> str:
    with np.errstate(over="ignore"):
        fits = all(np.array_equal(a.astype(DTYPES[dtype], copy=False), a) for a in tensors.values())
    return dtype if fits else "float32"
