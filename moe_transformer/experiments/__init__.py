"""Tools for research on a layer, a router or an hparam set."""

from moe_transformer.experiments.checker.promises import check
from moe_transformer.experiments.checker.report import CheckReport
from moe_transformer.experiments.comparisons.comparison import Comparison, compare
from moe_transformer.experiments.planning import Plan, plan
from moe_transformer.experiments.reports.page import report
from moe_transformer.experiments.sweeps.ledger import Trial
from moe_transformer.experiments.sweeps.worker import sweep

__all__ = [
    "CheckReport",
    "Comparison",
    "Plan",
    "Trial",
    "check",
    "compare",
    "plan",
    "report",
    "sweep",
]
