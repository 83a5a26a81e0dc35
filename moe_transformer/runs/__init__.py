"""The run directory: its record, tokenizer, checkpoints and metrics. See docs/training.md."""

from moe_transformer.runs.metrics import read_metrics
from moe_transformer.runs.run import Run, load

__all__ = ["Run", "load", "read_metrics"]
