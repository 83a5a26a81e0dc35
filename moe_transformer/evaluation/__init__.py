"""Losses over a split, metrics of decoded outputs, and evaluating a live run."""

from moe_transformer.evaluation import losses, output_metrics  # noqa: F401 (they register)
