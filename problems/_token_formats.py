"""The files of tokens that datatrove, Megatron and nanoGPT write."""

import pickle
import struct
from pathlib import Path
from typing import Any

import numpy as np

from moe_transformer import UserError
from moe_transformer.data import TokenFile

_SAMPLED_DOCUMENTS = 16
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Its mark, version, dtype, sequences and documents.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # By the first word of a header of 256.


def datatrove_file(path: Path) -> TokenFile:
    """NAME.ds has the ids, and NAME.ds.index where each document ends."""
    index = path.with_name(f"{path.name}.index")
    if not index.is_file():
        raise UserError(f"{index} is missing. datatrove writes it beside {path.name}.")
    count = index.stat().st_size // 8
    ends = np.fromfile(index, "<u8", min(count, _SAMPLED_DOCUMENTS)).tolist()
    tokens = int(np.fromfile(index, "<u8", 1, offset=8 * count - 8)[0]) if count else 0
    is_wide = path.is_file() and path.stat().st_size > 2 * tokens
    file = TokenFile(path, "<u4" if is_wide else "<u2", tokens, document_ends=ends)
    file.require_whole(index)
    return file


def datatrove_tokenizer(path: Path) -> str | None:
    """NAME.ds.metadata starts with TOKENIZER|BYTES."""
    metadata = path.with_name(f"{path.name}.metadata")
    if not metadata.is_file():
        return None
    return metadata.read_text("utf-8", "replace").partition("\n")[0].rpartition("|")[0] or None


def megatron_file(path: Path) -> TokenFile:
    """PREFIX.idx has a header, each sequence's length and place, and each document's first one."""
    index, header = path.with_suffix(".idx"), _MEGATRON_HEADER
    with index.open("rb") as file:
        mark, _, code, sequences, documents = header.unpack(
            file.read(header.size).ljust(header.size)
        )
    is_whole = index.stat().st_size >= header.size + 12 * sequences + 8 * documents
    if not (mark == b"MMIDIDX\0\0" and code in _MEGATRON_DTYPES and is_whole and sequences):
        raise UserError(f"{index} is not a whole Megatron index of token ids. Copy it again.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = np.memmap(index, "<i4", "r", header.size, sequences)
    places = np.memmap(index, "<i8", "r", header.size + 4 * sequences, sequences + documents)
    lasts = places[sequences:][1 : _SAMPLED_DOCUMENTS + 1] - 1
    *ends, tokens = (int(places[i] // dtype.itemsize + lengths[i]) for i in (*lasts, sequences - 1))
    tokens_file = TokenFile(path, dtype.str, tokens, document_ends=ends)
    tokens_file.require_whole(index)
    return tokens_file


def nanogpt_file(path: Path) -> TokenFile:
    """Bare 16-bit ids or, as llm.c and modded-nanogpt write them, ids after a header."""
    mark, _, count = [*np.fromfile(path, "<i4", 3).tolist(), 0, 0, 0][:3]
    if mark in _LLM_C_DTYPES:
        file = TokenFile(path, _LLM_C_DTYPES[mark], count, offset=1024)
    else:
        file = TokenFile(path, "<u2", path.stat().st_size // 2)
        head = np.fromfile(path, "<u2", 4096)
        if len(head) > 64 and head[1::2].max() < 4 and head[::2].max() > 4:
            raise UserError(f"{path} seems to hold 32-bit ids, and has no index that says so.")
    file.require_whole()
    return file


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds code, {module}.{name}")


def nanogpt_characters(meta: Path) -> list[str]:
    """The vocabulary of a character-level set, from its meta.pkl."""
    try:
        with meta.open("rb") as file:
            by_id = _PlainData(file).load()["itos"]
        return [str(by_id[i]) for i in range(len(by_id))]
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"{meta} is not nanoGPT's table of characters: {error}.") from None
