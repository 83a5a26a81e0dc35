"""The table of readers by suffix, and what problems ask of it. docs/data.md adds a reader."""

from moe_transformer.data.readers import columnar, delimited, json_lines  # noqa: F401 (to register)
from moe_transformer.data.readers.folders import document_filter, is_table
from moe_transformer.data.readers.formats import has_rows
from moe_transformer.data.readers.rows import Row, read_documents, read_rows
from moe_transformer.data.readers.structs import struct_restorer
from moe_transformer.data.readers.text import open_binary, uncompressed_name

__all__ = [
    "Row",
    "document_filter",
    "has_rows",
    "is_table",
    "open_binary",
    "read_documents",
    "read_rows",
    "struct_restorer",
    "uncompressed_name",
]
