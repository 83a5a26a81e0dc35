"""Generation, beam search, scoring and chat. See docs/decoding.md."""

from moe_transformer.decoding.chat import Chat
from moe_transformer.decoding.ensembles import ensemble
from moe_transformer.decoding.generation import generate, stream
from moe_transformer.decoding.options import Request
from moe_transformer.decoding.routes import Routes, route
from moe_transformer.decoding.samples import Sample, sample
from moe_transformer.decoding.scoring import score

__all__ = [
    "Chat",
    "Request",
    "Routes",
    "Sample",
    "ensemble",
    "generate",
    "route",
    "sample",
    "score",
    "stream",
]
