"""Cached, batched text generation. See docs/decoding.md."""

from moe_transformer.decoding.generation import generate, stream

__all__ = ["generate", "stream"]
