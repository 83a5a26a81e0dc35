"""The training step and loop, and setting a run up. See docs/training.md."""

from moe_transformer.evaluation.scores import evaluate
from moe_transformer.evaluation.tasks import evaluate_tasks
from moe_transformer.evaluation.watching import watch
from moe_transformer.training import distillation, multi_token, objectives  # noqa: F401 (they register)
from moe_transformer.training.batch_sources import BatchSource
from moe_transformer.training.forking import fork
from moe_transformer.training.loop import train
from moe_transformer.training.objectives import Objective
from moe_transformer.training.post_training import dpo, grpo, rewards  # noqa: F401 (they register)
from moe_transformer.training.post_training.policy import log_probs, make_batch, token_log_probs
from moe_transformer.training.stages import save

__all__ = [
    "BatchSource",
    "Objective",
    "evaluate",
    "evaluate_tasks",
    "fork",
    "log_probs",
    "make_batch",
    "save",
    "token_log_probs",
    "train",
    "watch",
]
