"""The training step and loop, optimizers, schedules and evaluation. See docs/training.md."""

from moe_transformer.training import output_metrics, schedules  # noqa: F401 (they register)
from moe_transformer.training.evaluation import evaluate
from moe_transformer.training.forking import fork
from moe_transformer.training.loop import train
from moe_transformer.training.watching import watch

__all__ = ["evaluate", "fork", "train", "watch"]
