"""Convolutions and pooling, along a document or on the grid that it flattens."""

from moe_transformer.layers.conv import convolution, grids, lconv  # noqa: F401 (they register)
