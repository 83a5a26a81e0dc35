"""Attention in which a query sees one span of the keys, or its own group's keys within that span.

Inside, each key head of each row is a stream, whose N queries are those of all its query heads.
"""

from moe_transformer.kernels.attention.groups import Groups, Limit, group_attention
from moe_transformer.kernels.attention.softmax import Attended, Scoring, merge
from moe_transformer.kernels.attention.spans import Span, span_attention

__all__ = [
    "Attended",
    "Groups",
    "Limit",
    "Scoring",
    "Span",
    "group_attention",
    "merge",
    "span_attention",
]
