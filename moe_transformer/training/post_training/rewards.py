"""What a completion is worth. A reward is a function `(config, completion, row)`."""

import re
from collections.abc import Mapping
from typing import Any

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.data.readers import Row
from moe_transformer.training.post_training.settings import GRPOConfig


@register.reward
def exact(config: Experiment, completion: str, row: Mapping[str, Any]) -> float:
    """1 if the completion is the row's answer. With grpo.pattern, the last match of each counts."""
    own = config[GRPOConfig]
    answer = Row("it", dict(row)).value(own.answer_key, "grpo.answer_key")
    if isinstance(answer, float) and answer.is_integer():  # As pandas saves a column of integers.
        answer = int(answer)
    if not isinstance(answer, str | int | float) or not (answer := str(answer).strip()):
        raise UserError(f'its "{own.answer_key}" is {answer!r}, and must be a text or a number.')
    if not own.pattern:
        return float(completion.strip() == answer)
    return float(
        _last_match(own.pattern, completion) == (_last_match(own.pattern, answer) or answer)
    )


@register.reward
def pattern(config: Experiment, completion: str, row: Mapping[str, Any]) -> float:
    """1 if grpo.pattern matches anywhere in the completion."""
    if not (wanted := config[GRPOConfig].pattern):
        raise UserError("it needs grpo.pattern, a regular expression.")
    return float(bool(wanted.search(completion)))


def _last_match(wanted: re.Pattern[str], text: str) -> str | None:
    """Its first group, if it has one."""
    found = [match[min(wanted.groups, 1)] or "" for match in wanted.finditer(text)]
    return found[-1].strip() if found else None
