"""What a completion is worth. A reward is a function `(config, completion, row)`."""

import decimal
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.readers import Row
from moe_transformer.training.post_training.settings import GRPOConfig

_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")


@register.reward
def exact(config: Experiment, completion: str, row: Mapping[str, Any]) -> float:
    """1 if the completion, or its last match of grpo.pattern, is the row's answer."""
    own = config[GRPOConfig]
    answer = Row("it", dict(row)).value(own.answer_key, "grpo.answer_key")
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        raise UserError(f'its "{own.answer_key}" is {answer!r}, and must be a text or a number.')
    if own.pattern:
        found = [match[min(own.pattern.groups, 1)] for match in own.pattern.finditer(completion)]
        completion = (found and found[-1]) or ""
    return float(_value(completion) == _value(str(answer).rpartition("#### ")[2]))


@register.reward
def pattern(config: Experiment, completion: str, row: Mapping[str, Any]) -> float:
    """1 if grpo.pattern matches anywhere in the completion."""
    if not (wanted := config[GRPOConfig].pattern):
        raise UserError("it needs grpo.pattern, a regular expression.")
    return float(bool(wanted.search(completion)))


def _value(text: str) -> str | decimal.Decimal:
    """So that 2,125 is 2125, and 42 is the 42.0 that a table may make of it."""
    text = unicodedata.normalize("NFC", text).strip()
    return decimal.Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text
