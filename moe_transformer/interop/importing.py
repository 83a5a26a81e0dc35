"""`moe import-hf`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer.data.hub import CONFIG_FILE
from moe_transformer.data.published import TOKENIZER_FILES, read_tokenizer
from moe_transformer.errors import UserError
from moe_transformer.interop.files import INDEX_FILE, STORED_DTYPES, Repository
from moe_transformer.interop.hf_config import experiment, read_shape
from moe_transformer.interop.tensors import EMBEDDING, UNEMBEDDING, tensor_views
from moe_transformer.interop.weights import TRAINED_K, keep_normalising, require_memory
from moe_transformer.models import abstract_model
from moe_transformer.models.model import resolve
from moe_transformer.parameters import placeholders
from moe_transformer.runs.creation import create_run, require_vacant
from moe_transformer.runs.paths import run_path
from moe_transformer.runs.record import Record, environment

_log = logging.getLogger(__name__)
KEPT_FIELDS = "max_position_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"
"""They have no setting, and wait in the run's record for an export."""


def import_hf(source: str | Path, run_dir: str | Path, *, revision: str | None = None) -> None:
    """Makes a run at step 0 of a Llama, Mixtral, OLMoE or Qwen3-MoE model and its tokenizer.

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
    require_memory(layout := placeholders(model))
    weights = {path: np.zeros(array.shape, array.dtype) for path, array in layout.items()}
    with repository.open_tensors() as holders:
        views = tensor_views(family, model, weights, shape.vocab_size)
        dtypes = _fill(views, holders, repository.name)
    for path in weights:
        if path.endswith(TRAINED_K):
            weights[path][...] = shape.num_experts_per_tok
    keep_normalising(weights)
    if shape.num_experts_per_tok == 1 and config.top_k.normalize and config.moe.k == 1:
        _log.warning(
            "at k = 1 every gate is 1, so only the balance losses would train the routers."
        )
    imported = {
        "source": repository.name,
        "revision": repository.revision,
        "dtype": dtypes.pop() if len(dtypes) == 1 else "float32",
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
    size = sum(view.size for view in views.values())
    _log.info(f"{family.model_type} with {size:,} parameters is step 0 of {folder}")


def _fill(views: Mapping[str, np.ndarray], holders: Mapping[str, Any], source: str) -> set[str]:
    """Copies each tensor into its view. Returns the dtypes that they were stored in."""
    # Old checkpoints store rotary frequencies, which transformers too works out again.
    unused = {n for n in holders.keys() - views.keys() if not n.endswith(".rotary_emb.inv_freq")}
    faults = {"Missing": views.keys() - holders.keys(), "Left over": unused - {UNEMBEDDING}}
    if found := [f"{fault}: {_some(names)}." for fault, names in faults.items() if names]:
        raise UserError(f"the tensors of {source} do not fit its {CONFIG_FILE}. {' '.join(found)}")
    dtypes = set()
    for name in [*views, *unused]:
        view, header = views.get(name, views[EMBEDDING]), holders[name].get_slice(name)
        if (shape := tuple(header.get_shape())) != view.shape:
            raise UserError(f"{name} of {source} is {shape}, and {CONFIG_FILE} needs {view.shape}.")
        if header.get_dtype() not in STORED_DTYPES:
            raise UserError(
                f"{name} of {source} is stored as {header.get_dtype()}, and only "
                f"{', '.join(STORED_DTYPES)} are implemented."
            )
        dtypes.add(STORED_DTYPES[header.get_dtype()])
        tensor = holders[name].get_tensor(name).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} of {source} is not finite.")
        if name in views:
            view[...] = tensor
        elif not np.array_equal(view, tensor):
            raise UserError(
                f"{source} has tie_word_embeddings=true, and its {name} is not its {EMBEDDING}. "
                "Set that to false, or remove the tensor."
            )
    return dtypes


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (
        f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    )
