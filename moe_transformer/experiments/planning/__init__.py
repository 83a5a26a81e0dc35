"""`moe plan`: whether a step fits a cluster, and how long training takes there."""

from moe_transformer.experiments.planning.planner import Plan, plan

__all__ = ["Plan", "plan"]
