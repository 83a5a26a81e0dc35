"""A shard: flat values in NAME.tokens, their CRCs in NAME.crc, and records' ends in NAME.ends.

docs/corpora.md has the format. Other tools' files of tokens are read as shards with no CRCs.
"""

import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_transformer.core.errors import UserError
from moe_transformer.storage.checksums import (
    Damaged,
    RunningCrcs,
    crc_span,
    require_intact,
    whole_blocks,
)

END_DTYPE = np.dtype("<u8")


def id_dtype(vocab_size: int) -> np.dtype:
    """Returns the type of a shard's ids, whose largest value is left free for `escape_id`."""
    return np.dtype("<u2" if vocab_size < 2**16 else "<u4")


def escape_id(dtype: np.dtype) -> int:
    """Returns what stands for an end token that a document spells, and that so ends nothing."""
    return int(np.iinfo(dtype).max)


class ShardBuilder:
    """Turns a shard's values into bytes as they come, and keeps what its other files need."""

    def __init__(self) -> None:
        self.values = 0
        self._crcs, self._ends = RunningCrcs(), array.array("Q")

    def add(self, values: np.ndarray, ends: Iterable[int]) -> bytes:
        """Returns the next bytes of NAME.tokens. A record stops at each of `ends` in `values`."""
        self._ends.extend(self.values + end for end in ends)
        self.values += values.size
        self._crcs.add(data := values.tobytes())
        return data

    @property
    def records(self) -> int:
        return len(self._ends)

    def crcs(self) -> bytes:
        return self._crcs.result()

    def ends(self) -> bytes:
        return np.asarray(self._ends, END_DTYPE).tobytes()


class TokenFile(NamedTuple):
    """A flat file of token ids, which is read in place."""

    path: Path
    dtype: str
    """Such as "<u2"."""
    tokens: int
    offset: int = 0
    """The bytes of its header."""
    document_ends: Sequence[int] = ()
    """The places just after some of its documents, by which a wrong tokenizer is noticed."""
    sha256: str = ""
    """If `moe prepare` wrote it. It then has CRCs, and the dtype's largest value stands for an end
    token within a document."""

    def require_whole(self, named_by: Path | None = None) -> None:
        """Refuses a file that is missing, or is not of the size that its tokens take."""
        if not self.path.is_file():
            raise UserError(f"{self.path} is missing, though {named_by} names it. {self._remedy}")
        wanted = self._byte_at(self.tokens)
        if (size := self.path.stat().st_size) != wanted:
            raise UserError(f"{self.path} has {size:,} bytes, and not {wanted:,}. {self._remedy}")

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns these ids, checked against their CRCs if there are any."""
        try:
            return np.frombuffer(self._bytes(self._byte_at(start), self._byte_at(stop)), self.dtype)
        except Damaged:
            raise UserError(
                f"{self.path} is damaged near token {start:,}. {self._remedy}"
            ) from None
        except OSError as error:
            path = error.filename or self.path
            raise UserError(f"{path} cannot be read: {error.strerror}. {self._remedy}") from None

    @property
    def _remedy(self) -> str:
        again = "Delete it if it is there, and run the same `moe prepare` again."
        return again if self.sha256 else "Copy it again."

    def _byte_at(self, token: int) -> int:
        return self.offset + token * np.dtype(self.dtype).itemsize

    def _bytes(self, start: int, stop: int) -> bytes:
        if not self.sha256:
            return self._unchecked(self.path, start, stop)
        blocks, crcs = whole_blocks(start, stop), crc_span(start, stop)
        data = self._unchecked(
            self.path, blocks.start, min(blocks.stop, self._byte_at(self.tokens))
        )
        require_intact(data, self._unchecked(self.path.with_suffix(".crc"), crcs.start, crcs.stop))
        return data[start - blocks.start : stop - blocks.start]

    def _unchecked(self, path: Path, start: int, stop: int) -> bytes:
        # The pages of a memory map would count as this process's memory.
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            data = file.read(stop - start)
        if len(data) < stop - start:
            raise UserError(f"{path} is cut short. {self._remedy}")
        return data
