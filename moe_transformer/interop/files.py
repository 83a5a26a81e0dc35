"""Reads and writes the safetensors of a Hugging Face model's folder."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from moe_transformer.data.hub import ModelFolder
from moe_transformer.errors import UserError

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Repository(ModelFolder):
    """With its tensors."""

    @contextlib.contextmanager
    def open_tensors(self) -> Iterator[dict[str, Any]]:
        """For each tensor's name, the open safetensors file that has it."""
        import safetensors

        self.fetch([WEIGHTS_FILE])
        shards = self._shards()
        self.fetch(shards)
        with contextlib.ExitStack() as stack:
            holders: dict[str, Any] = {}
            for shard in shards:
                if not self.has(shard):
                    raise UserError(f"{self.name} has no {shard}, which {INDEX_FILE} names.")
                try:
                    file = stack.enter_context(safetensors.safe_open(self.folder / shard, "numpy"))
                except safetensors.SafetensorError as error:
                    raise UserError(
                        f"{shard} of {self.name} is damaged, cut short, or only a Git LFS "
                        f"pointer: {error}."
                    ) from None
                if twice := holders.keys() & file.keys():
                    raise UserError(f"two files of {self.name} have the tensor {min(twice)}.")
                holders |= dict.fromkeys(file.keys(), file)
            yield holders

    def _shards(self) -> list[str]:
        if self.has(WEIGHTS_FILE):  # As in transformers, it goes before an index.
            return [WEIGHTS_FILE]
        if not self.has(INDEX_FILE):
            raise UserError(
                f"{self.name} has no {WEIGHTS_FILE} or {INDEX_FILE}. Only safetensors are read: "
                "load other formats in transformers, and call save_pretrained."
            )
        places = self.read_json(INDEX_FILE).get("weight_map")
        names = list(places.values()) if isinstance(places, dict) else []
        if not names or not all(isinstance(n, str) and Path(n).name == n for n in names):
            raise UserError(
                f"the weight_map in {INDEX_FILE} of {self.name} must name files in that folder."
            )
        return sorted(set(names))


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", "utf-8")


def write_tensors(
    folder: Path, tensors: Mapping[str, np.ndarray], dtype: str, shard_bytes: int
) -> None:
    """Converts a shard at a time, so that memory holds no second copy of the whole model."""
    import huggingface_hub
    import safetensors.numpy

    kind = np.dtype(DTYPES[dtype])
    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda array: array.size * kind.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        with np.errstate(over="ignore"):
            shard = {name: np.ascontiguousarray(tensors[name], kind) for name in names}
        if bad := [name for name, array in shard.items() if not np.isfinite(array).all()]:
            raise UserError(f"{bad[0]} is not finite in {dtype}.")
        try:
            safetensors.numpy.save_file(shard, folder / file, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise UserError(f"{file} cannot be written: {error}.") from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / INDEX_FILE, index)
