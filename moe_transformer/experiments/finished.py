"""Tells a run that has its final results from one that was stopped just short of them."""

import collections
from pathlib import Path

from moe_transformer.runs.early_stopping import has_ended
from moe_transformer.runs.metrics import read_metrics
from moe_transformer.runs.record import read_record


def is_finished(run_dir: Path) -> bool:
    """Whether the run has taken its last step, and has logged the evaluation that follows it."""
    last_rows = collections.deque(read_metrics(run_dir), maxlen=1)
    if not (last_rows and has_ended(run_dir, last_rows[0]["step"])):
        return False
    return "eval/loss" in last_rows[0] or "validation" not in read_record(run_dir).fingerprint
