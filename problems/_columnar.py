"""Streams the rows of a Parquet or Arrow file."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from moe_transformer import UserError

SUFFIXES = ".parquet", ".arrow"
_BATCH_ROWS = 256


def read_records(file: Path, wanted: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place and fields. If all `wanted` columns exist, in any case, no other is read.

    A struct's fields are columns too, as in translation.en.
    """
    number, head = 0, b""
    try:
        with file.open("rb") as stream:
            head = stream.read(24)
            stream.seek(0)
            is_parquet = file.suffix.lower() == ".parquet"
            for batch in _parquet(stream, wanted) if is_parquet else _arrow(stream, head):
                table = batch.flatten()
                for fields in table.select(_chosen(table.column_names, wanted)).to_pylist():
                    yield f"{file}, row {(number := number + 1):,}", fields
    except FileNotFoundError:
        raise UserError(f"{file} does not exist. Check the path.") from None
    except Exception as error:  # Arrow and each server's client have their own kinds.
        if head.startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is only a Git LFS pointer. Run git lfs pull.") from None
        kind, cause = file.suffix[1:].title(), " ".join(str(error).split())[:200]
        place = f" after row {number:,}" * (number > 0)
        raise UserError(
            f"{file} cannot be read as {kind}{place} ({cause}). Copy or download it again."
        ) from None


def _chosen(names: list[str], wanted: Collection[str]) -> list[str]:
    folded = {name.casefold() for name in wanted}
    found = [name for name in names if name.casefold() in folded]
    return found if folded and folded == {name.casefold() for name in found} else names


def _parquet(stream: Any, wanted: Collection[str]) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    names = pyarrow.Table.from_batches([], file.schema_arrow).flatten().column_names
    for batch in file.iter_batches(_BATCH_ROWS, columns=_chosen(names, wanted), use_threads=False):
        yield pyarrow.Table.from_batches([batch])


def _arrow(stream: Any, head: bytes) -> Iterator[Any]:
    """Feather is the file format, and Hugging Face's `save_to_disk` writes the stream format."""
    import pyarrow.ipc

    if head.startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(stream)
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield pyarrow.Table.from_batches([batch.slice(start, _BATCH_ROWS)])
