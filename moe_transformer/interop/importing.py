"""`moe import-hf`."""

import collections
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.data.tokenizers.hub import CONFIG_FILE
from moe_transformer.data.tokenizers.published import TOKENIZER_FILES, read_tokenizer
from moe_transformer.interop.files import CODES, DTYPES, INDEX_FILE, Repository, is_finite
from moe_transformer.interop.hf_config import experiment
from moe_transformer.interop.quantization import dequantized
from moe_transformer.interop.room import require_room, total_bytes
from moe_transformer.interop.shape import Shape, read_shape
from moe_transformer.interop.tensors import EMBEDDING, TRAINED_K, UNEMBEDDING, Place, places
from moe_transformer.models import abstract_model
from moe_transformer.models.by_layer import placeholders
from moe_transformer.models.model import resolve
from moe_transformer.runs.creation import create_run
from moe_transformer.runs.deferred import Deferred
from moe_transformer.runs.folders import require_vacant
from moe_transformer.runs.quantizing import packed_weights
from moe_transformer.runs.record import Record, environment
from moe_transformer.storage.paths import run_path

_log = logging.getLogger(__name__)
KEPT_FIELDS = "max_position_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"
"""They have no setting, and wait in the run's record for an export."""
_BESIDE_TOWERS = "model.language_model."
Tensors = Mapping[str, Deferred]


def import_hf(source: str | Path, run_dir: str | Path, *, revision: str | None = None) -> None:
    """Makes a run at step 0 of a model of a registered family, and its tokenizer.

    `source` is a folder, or else a name on the Hugging Face Hub, read at `revision`.
    """
    require_vacant(folder := run_path(run_dir))
    repository = Repository(source, revision)
    repository.fetch([CONFIG_FILE, INDEX_FILE, *TOKENIZER_FILES])
    keys = repository.read_json(CONFIG_FILE)
    try:
        family, shape = read_shape(keys)
        config = resolve(experiment(family, shape))
        model = abstract_model(config, shape.vocab_size)
    except UserError as error:
        raise UserError(f"{CONFIG_FILE} of {repository.name}: {error}") from None
    tokenizer = read_tokenizer(repository, shape.vocab_size, shape.eos_token_id)
    weights = {path: Deferred.of(zeros) for path, zeros in placeholders(model).items()}
    least = {path: own.map(np.asarray, np.float16) for path, own in weights.items()}
    least_bytes = total_bytes(least) // (4 if _is_mxfp4(keys) else 1)
    require_room(least, {repository.folder: repository.bytes_to_fetch(), folder: least_bytes})

    stored, towers = _language_model(repository.tensors())
    usual = stored[EMBEDDING].dtype if EMBEDDING in stored else np.dtype(np.float32)
    tensors = dequantized(stored, keys.get("quantization_config"), usual)
    wanted = places(family, model, shape.vocab_size, lambda place: place.name in tensors)
    _require_fit(wanted, tensors, shape, repository.name)
    by_path = collections.defaultdict[str, list[Place]](list)
    for place in wanted:
        for path in place.parts.keys() & weights.keys():
            by_path[path].append(place)
    weights |= {p: _assembled(p, own, tensors, repository.name) for p, own in by_path.items()}
    trained_k = Deferred.of(np.float32(max(shape.num_experts_per_tok, 2)))  # So that k = 1 is too.
    weights |= {path: trained_k for path in weights if path.endswith(TRAINED_K)}
    floats = dict(weights)
    in_mxfp4 = {path for path, own in by_path.items() if f"{own[0].name}_blocks" in stored}
    config = _kept_in_mxfp4(config, in_mxfp4, weights, shape.vocab_size)
    require_room(floats, {folder: total_bytes(weights)})
    if shape.num_experts_per_tok == 1 and config.top_k.normalize and config.moe.k == 1:
        _log.warning(
            "at k = 1 every gate is 1, so only the balance losses would train the routers."
        )
    imported = {
        "source": repository.name,
        "revision": repository.revision,
        "model_type": family.model_type,
        "dtype": usual.name,
        "tensors": {place.form.name: tensors[place.name].dtype.name for place in wanted},
        **({"left_out": towers} if towers else {}),
        **{field: getattr(shape, field) for field in KEPT_FIELDS},
    }
    record = Record(
        problem=None,
        data=None,
        fingerprint={},
        tasks=[task.to_dict() for task in model.tasks],
        config=config.to_dict(),
        history=[{"step": 0, **environment(), "changed": {}}],
        origin={"imported": imported},
    )
    create_run(folder, record, tokenizer, weights)
    size = sum(tensors[place.name].size for place in wanted)
    _log.info(f"{family.model_type} with {size:,} parameters is step 0 of {folder}")


def _language_model(tensors: Tensors) -> tuple[Tensors, list[str]]:
    """Returns its tensors, as a model of text alone names them, and the parts that are left out."""
    if not any(name.startswith(_BESIDE_TOWERS) for name in tensors):
        return tensors, []
    others = {n for n in tensors if n.startswith("model.") and not n.startswith(_BESIDE_TOWERS)}
    if towers := sorted({name.split(".")[1] for name in others}):
        size = sum(tensors[name].size for name in others)
        _log.info(f"it takes the language model, and leaves {', '.join(towers)}: {size:,} numbers.")
    kept = tensors.keys() - others
    return {name.replace(_BESIDE_TOWERS, "model.", 1): tensors[name] for name in kept}, towers


def _is_mxfp4(keys: Mapping[str, Any]) -> bool:
    return (keys.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def _kept_in_mxfp4(
    config: Experiment, paths: Set[str], weights: dict[str, Deferred], vocab_size: int
) -> Experiment:
    """Packs these `weights` again, which loses nothing. Returns the settings that say so."""
    if not paths:
        return config
    by_name = {re.sub(r"_\d+/", r"_\\d+/", path) + "$" for path in paths}
    is_in_all_layers = paths == {p for p in weights if any(re.search(n, p) for n in by_name)}
    patterns = by_name if is_in_all_layers else {f"{path}$" for path in paths}
    config = config.override({"rules.dtype": json.dumps(dict.fromkeys(sorted(patterns), "mxfp4"))})
    weights |= packed_weights(abstract_model(config, vocab_size), weights)
    return config


def _assembled(path: str, own: Sequence[Place], tensors: Tensors, source: str) -> Deferred:
    """One of our arrays, in the dtype of its tensors if they have only one."""
    dtypes, shape = {tensors[place.name].dtype for place in own}, own[0].parts[path].shape
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read() -> np.ndarray:
        array = np.zeros(shape, dtype)
        for place in own:
            if not is_finite(tensor := tensors[place.name].read()):
                raise UserError(f"{place.name} of {source} is not finite.")
            theirs, ours = place.views(tensor, path, array)
            ours[...] = theirs
        return array

    return Deferred(shape, dtype, read)


def _require_fit(wanted: Sequence[Place], tensors: Tensors, shape: Shape, source: str) -> None:
    shapes = {place.name: place.shape for place in wanted}
    others = tensors.keys() - shapes.keys()
    if further := {*filter(functools.partial(_predicts_further, shape), others)}:
        _log.info(
            f"as in transformers, {len(further):,} tensors of multi-token prediction are left."
        )
    # Old checkpoints store rotary frequencies, which transformers too works out again.
    unused = {n for n in others - further if not n.endswith(".rotary_emb.inv_freq")}
    faults = {"Missing": shapes.keys() - tensors.keys(), "Left over": unused - {UNEMBEDDING}}
    if found := [f"{fault}: {_some(names)}." for fault, names in faults.items() if names]:
        raise UserError(f"the tensors of {source} do not fit its {CONFIG_FILE}. {' '.join(found)}")
    for name, needed in shapes.items():
        if (own := tensors[name]).shape != needed:
            raise UserError(f"{name} of {source} is {own.shape}, and {CONFIG_FILE} needs {needed}.")
        if own.dtype.name not in DTYPES:
            raise UserError(
                f"{name} of {source} is stored as {CODES[own.dtype]}, and has no scales that "
                "quantization_config accounts for."
            )
    if unused and not np.array_equal(tensors[UNEMBEDDING].read(), tensors[EMBEDDING].read()):
        raise UserError(
            f"{source} has tie_word_embeddings=true, and its {UNEMBEDDING} is not its {EMBEDDING}. "
            "Set that to false to use both."
        )


def _predicts_further(shape: Shape, name: str) -> bool:
    block = re.match(r"model\.layers\.(\d{1,9})\.", name)
    beyond = int(block[1]) - shape.num_hidden_layers if block else -1
    return name.startswith("mtp.") or 0 <= beyond < shape.num_nextn_predict_layers


def _some(names: Set[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
