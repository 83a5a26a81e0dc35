"""The CRC-32 of a file."""

import zlib
from pathlib import Path

_PIECE_BYTES = 2**22


def size_and_crc(file: Path) -> list[int]:
    size = crc = 0
    with file.open("rb") as reading:
        while piece := reading.read(_PIECE_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return [size, crc]
