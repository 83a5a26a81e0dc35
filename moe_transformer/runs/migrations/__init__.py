"""The only code that knows older formats.

A migration works in memory, and changes no stored file. So a read-only run opens, and a kill leaves
nothing half done. The record takes the new format when the run next writes it, atomically.
"""

from typing import Any

from moe_transformer.runs.migrations import format_1
from moe_transformer.runs.migrations.unjoined_checkpoints import readable_item

__all__ = ["readable_item", "upgraded"]

_FROM_VERSION = {1: format_1.to_format_2}


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a stored record in the newest format."""
    if fields["format_version"] < 1:
        raise ValueError("its format_version is below 1")
    while migration := _FROM_VERSION.get(fields["format_version"]):
        fields = migration(fields)
    return fields
