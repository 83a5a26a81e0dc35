"""Model bodies, and the stack that runs a layer string."""

from moe_transformer.models import one_stack, reversible, two_stacks  # noqa: F401 (they register)
from moe_transformer.models.building import abstract_model, build_model
from moe_transformer.models.model import Batch, Model
from moe_transformer.models.residual import Place, Residual
from moe_transformer.models.size import model_size
from moe_transformer.models.stack import Stack

__all__ = [
    "Batch",
    "Model",
    "Place",
    "Residual",
    "Stack",
    "abstract_model",
    "build_model",
    "model_size",
]
