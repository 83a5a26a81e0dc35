"""Optimizers, learning-rate schedules, parameter groups and low-memory updates."""

from moe_transformer.optim import muonh, schedules  # noqa: F401 (they register)
from moe_transformer.optim.optimizers import WholeUpdate

__all__ = ["WholeUpdate"]
