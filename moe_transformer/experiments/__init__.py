"""Tools for research on a layer, a router or an hparam set."""

from moe_transformer.experiments.checker.promises import check
from moe_transformer.experiments.checker.report import CheckReport
from moe_transformer.experiments.comparisons.comparison import Comparison, compare
from moe_transformer.experiments.comparisons.ladder import Ladder, compare_ladder
from moe_transformer.experiments.dial import scaled
from moe_transformer.experiments.planning import Plan, plan
from moe_transformer.experiments.pruning import prune
from moe_transformer.experiments.reports.page import report, report_numbers
from moe_transformer.experiments.scaling_laws.study import scaling
from moe_transformer.experiments.sweeps.ledger import Trial
from moe_transformer.experiments.sweeps.worker import sweep

__all__ = [
    "CheckReport",
    "Comparison",
    "Ladder",
    "Plan",
    "Trial",
    "check",
    "compare",
    "compare_ladder",
    "plan",
    "prune",
    "report",
    "report_numbers",
    "scaled",
    "scaling",
    "sweep",
]
