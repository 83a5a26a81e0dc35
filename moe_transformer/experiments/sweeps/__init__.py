"""Sweeps in wandb's format, run with no server. See docs/experiments.md."""
