"""Metrics that compare a split's decoded outputs with its targets."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from moe_transformer.core.config import Experiment, Section
from moe_transformer.core.registry import register


@register.section("bleu")
class BleuConfig(Section):
    tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    """sacreBLEU's tokenizer. Text that is already tokenised takes none."""
    lowercase: bool = False
    """Whether case is ignored."""


@register.metric
def bleu(config: Experiment, outputs: Sequence[str], targets: Sequence[str]) -> float:
    """Corpus BLEU by sacreBLEU (Post, 2018), from 0 to 100."""
    from sacrebleu.metrics import BLEU

    own = config[BleuConfig]
    metric = BLEU(lowercase=own.lowercase, tokenize=own.tokenize, force=own.tokenize == "none")
    return metric.corpus_score(outputs, [targets]).score


@register.metric
def exact_match(config: Experiment, outputs: Sequence[Any], targets: Sequence[Any]) -> float:
    """The share of the outputs that are wholly right."""
    return float(np.mean([np.array_equal(*pair) for pair in zip(outputs, targets, strict=True)]))
