"""Optimizers, learning-rate schedules, parameter groups and low-memory updates."""

from moe_transformer.optim import optimizers, schedules  # noqa: F401 (they register)
