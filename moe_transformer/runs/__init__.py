"""The run directory: its record, tokenizer, checkpoints and metrics. See docs/training.md."""

from moe_transformer.runs.averaging import average
from moe_transformer.runs.metrics import read_metrics
from moe_transformer.runs.quantizing import quantize
from moe_transformer.runs.run import Run, load

__all__ = ["Run", "average", "load", "quantize", "read_metrics"]
