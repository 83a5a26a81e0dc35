"""What a sweep says about how its trials are to be compared."""

import collections
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from moe_transformer.experiments.sweeps.definition import parse_definition
from moe_transformer.experiments.sweeps.ledger import LEDGER_FILE, candidate, read_ledger


class SweepTerms(NamedTuple):
    equal: str | None = None
    """The axis on which every trial had the same budget."""
    steps: int | None = None
    """The steps that this budget bought, as the mean over the seeds, whose routing may differ."""
    higher_is_better: bool | None = None
    """The sweep's goal, if it states one for the metric that is compared."""


def sweep_terms(folder: Path, metric: str) -> dict[str, SweepTerms]:
    """Returns them by each trial's name. A folder that holds no sweep has none."""
    if not (folder / LEDGER_FILE).exists():
        return {}
    ledger = read_ledger(folder)
    definition = parse_definition(ledger.definition, str(folder / LEDGER_FILE))
    has_goal = definition.metric.name == metric and "goal" in definition.metric.model_fields_set
    higher_is_better = definition.metric.goal == "maximize" if has_goal else None
    candidates = collections.defaultdict(list)
    for trial in ledger.trials:
        candidates[json.dumps(candidate(trial.values), sort_keys=True)].append(trial)
    terms = {}
    for seeds in candidates.values():
        lengths = [trial.found["train.steps"] for trial in seeds if "train.steps" in trial.found]
        steps = round(statistics.mean(lengths)) if lengths else None
        for trial in seeds:
            terms[trial.name] = SweepTerms(definition.equal, steps, higher_is_better)
    return terms
