"""Streams the rows of a Parquet or Arrow file. A struct's fields are columns: translation.en."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_transformer.core.registry import register

if TYPE_CHECKING:
    import pyarrow

_BATCH_ROWS = 256


class JsonObject(dict[str, Any]):
    """An object from a column of JSON. Unlike a struct, it has only the fields it was given."""


@register.reader
def parquet(file: Path, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """Parquet, of which only the needed columns are read."""
    import pyarrow.parquet

    with file.open("rb") as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        names = pyarrow.Table.from_batches([], table.schema_arrow).flatten().column_names
        for batch in table.iter_batches(
            _BATCH_ROWS, columns=_needed_columns(names, wanted), use_threads=False
        ):
            yield from _rows(batch, wanted)


@register.reader
def arrow(file: Path, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """Arrow's file format, as in Feather, or its stream format, as `save_to_disk` writes."""
    import pyarrow.ipc

    with file.open("rb") as stream:
        is_file_format = stream.read(6) == b"ARROW1"  # The two share their suffix.
        stream.seek(0)
        if is_file_format:
            table = pyarrow.ipc.open_file(stream)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from _rows(batch.slice(start, _BATCH_ROWS), wanted)


def _rows(batch: "pyarrow.RecordBatch", wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    import pyarrow

    table = pyarrow.Table.from_batches([batch]).flatten()
    table = table.select(_needed_columns(table.column_names, wanted))
    json_columns = [column for column in table.schema if _holds_json(column.type)]
    for fields in table.to_pylist():
        for column in json_columns:
            fields[column.name] = _parsed(fields[column.name], column.type)
        yield fields


def _needed_columns(names: list[str], wanted: Collection[str]) -> list[str]:
    """Returns the `wanted` columns in any case or, if one is missing, all, for a message."""
    folded = {name.casefold() for name in wanted}
    matches = [name for name in names if name.casefold() in folded]
    return matches if folded and folded == {name.casefold() for name in matches} else names


def _holds_json(kind: "pyarrow.DataType") -> bool:
    """Whether an Arrow type has JSON text in it, which is how `datasets` stores mixed objects."""
    children = (kind.field(i).type for i in range(kind.num_fields))
    return _is_json(kind) or any(map(_holds_json, children))


def _is_json(kind: "pyarrow.DataType") -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _parsed(value: Any, kind: "pyarrow.DataType") -> Any:
    """Returns a value of the Arrow type `kind`, with its JSON text read."""
    if isinstance(value, list):
        return [_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    if value is not None and _is_json(kind):
        return json.loads(value, object_hook=JsonObject)
    return value
