"""Streams the rows of a Parquet or Arrow file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from moe_transformer import UserError

SUFFIXES = ".parquet", ".arrow"
_BATCH_ROWS = 256


class JsonObject(dict[str, Any]):
    """An object from a column of JSON. Unlike a struct, it has only the fields it was given."""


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
                table = table.select(_chosen(table.column_names, wanted))
                with_json = [field for field in table.schema if _holds_json(field.type)]
                for fields in table.to_pylist():
                    for field in with_json:
                        fields[field.name] = _parsed(fields[field.name], field.type)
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


def _holds_json(kind: Any) -> bool:
    """Whether an Arrow type has JSON text in it, which is how `datasets` stores mixed objects."""
    children = (kind.field(i).type for i in range(kind.num_fields))
    return _is_json(kind) or any(map(_holds_json, children))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _parsed(value: Any, kind: Any) -> Any:
    """Returns a value of the Arrow type `kind`, with its JSON text read."""
    if isinstance(value, list):
        return [_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if value is not None and _is_json(kind):
        return json.loads(value, object_hook=JsonObject)
    return value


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
