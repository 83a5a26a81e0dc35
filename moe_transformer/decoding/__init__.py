"""Cached, batched generation, beam search and scoring. See docs/decoding.md."""

from moe_transformer.decoding.ensembles import ensemble
from moe_transformer.decoding.generation import generate, stream
from moe_transformer.decoding.routes import Routes, route
from moe_transformer.decoding.scoring import score

__all__ = ["Routes", "ensemble", "generate", "route", "score", "stream"]
