"""CRC-32s: of a whole file, and of each block of a file that is read at random."""

import zlib
from pathlib import Path

_PIECE_BYTES = 2**22
BLOCK_BYTES = 2**13
"""Each has its own CRC, so that a few bytes are checked without reading much else."""


class Damaged(Exception):
    """A file is cut short, or does not match its CRCs."""


def size_and_crc(file: Path) -> list[int]:
    size = crc = 0
    with file.open("rb") as reading:
        while piece := reading.read(_PIECE_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]


def block_crcs(data: bytes | bytearray | memoryview) -> bytes:
    """Returns the CRC of each block, in 4 little-endian bytes. The last block may be short."""
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(4, "little") for block in blocks)


def crc_span(start: int, stop: int) -> slice:
    """Returns the part of a file's `block_crcs` that covers these bytes of the file."""
    return slice(4 * (start // BLOCK_BYTES), 4 * -(-stop // BLOCK_BYTES))


def whole_blocks(start: int, stop: int) -> slice:
    """Returns the bytes of the blocks that these bytes are in. It may end beyond the file."""
    return slice(start - start % BLOCK_BYTES, stop + -stop % BLOCK_BYTES)


def require_intact(blocks: bytes | memoryview, crcs: bytes) -> None:
    if block_crcs(blocks) != crcs:
        raise Damaged


class RunningCrcs:
    """The `block_crcs` of bytes that come in pieces of any size."""

    def __init__(self) -> None:
        self._crcs, self._unsummed = bytearray(), bytearray()

    def add(self, data: bytes) -> None:
        self._unsummed += data
        if whole := len(self._unsummed) // BLOCK_BYTES * BLOCK_BYTES:
            self._crcs += block_crcs(self._unsummed[:whole])
            del self._unsummed[:whole]

    def result(self) -> bytes:
        return bytes(self._crcs) + block_crcs(self._unsummed)
