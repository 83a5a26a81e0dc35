"""The training step and loop, optimizers, schedules and evaluation. See docs/training.md."""

from moe_transformer.training import output_metrics  # noqa: F401 (they register)
from moe_transformer.training.evaluation import evaluate
from moe_transformer.training.loop import train

__all__ = ["evaluate", "train"]
