"""Reads and writes the safetensors of a Hugging Face model's folder."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.data.tokenizers.hub import ModelFolder
from moe_transformer.runs.deferred import Deferred

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
_BY_CODE: dict[str, Any] = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16}
_BY_CODE |= {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "U8": np.uint8,
}
CODES = {np.dtype(kind): code for code, kind in _BY_CODE.items()}


class Repository(ModelFolder):
    """With its tensors."""

    def tensors(self) -> dict[str, Deferred]:
        self.fetch([WEIGHTS_FILE])
        self.fetch(shards := self._shards())
        found: dict[str, Deferred] = {}
        for shard in shards:
            if twice := found.keys() & (own := self._tensors_in(shard)):
                raise UserError(f"two files of {self.name} have the tensor {min(twice)}.")
            found |= own
        return found

    def bytes_to_fetch(self) -> int:
        """As far as the index says."""
        if self.is_local or not self.has(INDEX_FILE):
            return 0
        notes = self.read_json(INDEX_FILE).get("metadata")
        total = notes.get("total_size") if isinstance(notes, dict) else None
        there = sum((self.folder / n).stat().st_size for n in self._shards() if self.has(n))
        return max(total - there, 0) if isinstance(total, int) else 0

    def _tensors_in(self, shard: str) -> dict[str, Deferred]:
        """The library checks the file. It would keep all that it reads mapped, and has no FP8."""
        import safetensors

        if not self.has(shard):
            raise UserError(f"{self.name} has no {shard}, which {INDEX_FILE} names.")
        try:
            with safetensors.safe_open(path := self.folder / shard, "numpy") as checked:
                names = checked.offset_keys()
        except safetensors.SafetensorError as error:
            raise UserError(
                f"{shard} of {self.name} is damaged, cut short, or only a Git LFS pointer: {error}."
            ) from None
        with path.open("rb") as file:
            header, found = json.loads(file.read(int.from_bytes(file.read(8), "little"))), {}
            start = file.tell()
        for name in names:
            if (code := header[name]["dtype"]) not in _BY_CODE:
                raise UserError(f"{name} of {self.name} is stored as {code}, which is not read.")
            form = tuple(header[name]["shape"]), np.dtype(_BY_CODE[code])
            offset = start + header[name]["data_offsets"][0]
            found[name] = Deferred(*form, functools.partial(_read, path, offset, *form))
        return found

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


def _read(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)


def is_finite(array: np.ndarray) -> bool:
    flat = array.ravel("K")
    return all(np.isfinite(flat[i : i + 2**22]).all() for i in range(0, flat.size, 2**22))


def write_tensors(
    folder: Path, tensors: Mapping[str, Deferred], shard_bytes: int, file_name: str = WEIGHTS_FILE
) -> None:
    """One at a time, where the library would hold a whole shard."""
    import huggingface_hub

    split = huggingface_hub.split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=file_name.replace(".", "{suffix}."),
        max_shard_size=shard_bytes,
    )
    bar = progress("writing", "B", total=sum(tensor.nbytes for tensor in tensors.values()))
    for shard, names in split.filename_to_tensors.items():
        header, offsets = _header({name: tensors[name] for name in names})
        with (folder / shard).open("wb") as file:
            file.write(header)
            for name in names:
                if not is_finite(array := np.ascontiguousarray(tensors[name].read())):
                    raise UserError(f"{name} is not finite in {array.dtype}.")
                file.seek(len(header) + offsets[name])
                file.write(array.ravel().view(np.uint8).data)
                bar.update(array.nbytes)
                del array
    bar.close()
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / INDEX_FILE, index)


def _header(tensors: Mapping[str, Deferred]) -> tuple[bytes, dict[str, int]]:
    """And where each tensor starts after it. The widest numbers go first, so all are aligned."""
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name, own in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets[name], end = end, end + own.nbytes
        place = [offsets[name], end]
        fields[name] = {"dtype": CODES[own.dtype], "shape": own.shape, "data_offsets": place}
    text = json.dumps(fields).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
