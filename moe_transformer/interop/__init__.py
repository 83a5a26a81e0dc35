"""Hugging Face models in and out, and upcycling. docs/hugging_face.md is the manual."""

from moe_transformer.interop import families  # noqa: F401 (they register)
from moe_transformer.interop.exporting import export_hf
from moe_transformer.interop.family import Family, Tensor
from moe_transformer.interop.importing import import_hf
from moe_transformer.interop.upcycling import upcycle

__all__ = ["Family", "Tensor", "export_hf", "import_hf", "upcycle"]
