"""Model bodies, and the stack that runs a layer string."""

from moe_transformer.models import (  # noqa: F401 (they register)
    attention_residual,
    hyper_connections,
    one_stack,
    reversible,
    two_stacks,
)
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
