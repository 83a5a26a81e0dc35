"""A Hugging Face model's folder: fetching it, and reading and writing its JSON and safetensors."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from moe_transformer.errors import UserError

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
STORED_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class Repository:
    """A local folder, or else a model on the Hub, of which only the files asked for are fetched."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.revision = os.fspath(name), revision
        self.folder = Path(name).expanduser()
        self.is_local = self.folder.is_dir()
        if not self.name.strip():
            raise UserError("the model's name is empty. Give a folder, or a name on the Hub.")
        if self.folder.is_file():
            raise UserError(f"{name} is a file. Give the folder that has {CONFIG_FILE}.")
        if self.is_local and revision:
            raise UserError(f"--revision is for a model on the Hub, and {name} is a folder.")
        if self.is_local:
            self.name = str(self.folder.resolve())

    def fetch(self, files: Sequence[str]) -> None:
        """Those that exist are then in `folder`, and all from the commit of the first call."""
        if self.is_local:
            return
        import huggingface_hub
        from huggingface_hub import errors

        try:
            place = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=list(files)
            )
        except errors.HFValidationError:
            raise UserError(
                f"{self.name} is not a folder, or a name on the Hub such as OWNER/MODEL."
            ) from None
        except Exception as error:  # Its errors, and its HTTP client's, have no common base.
            cause = " ".join(str(error).split())[:400]
            raise UserError(
                f"{self.name} is not a folder, and cannot be fetched from the Hugging Face Hub "
                f"({type(error).__name__}: {cause})"
            ) from None
        self.folder = Path(str(place))
        self.revision = self.folder.name

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_text(self, file: str) -> str:
        if not self.has(file):
            raise UserError(f"{self.name} has no {file}.")
        data = (self.folder / file).read_bytes()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise UserError(f"{file} of {self.name} is not Unicode text: {error}.") from None

    def read_json(self, file: str) -> dict[str, Any]:
        text = self.read_text(file)
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} of {self.name} is not JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise UserError(f"{file} of {self.name} is not a JSON object.")
        return fields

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
