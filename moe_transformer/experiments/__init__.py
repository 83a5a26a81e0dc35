"""Tools for research on a layer, a router or an hparam set."""

from moe_transformer.experiments.checker.promises import check
from moe_transformer.experiments.checker.report import CheckReport
from moe_transformer.experiments.planning import Plan, plan

__all__ = ["CheckReport", "Plan", "check", "plan"]
