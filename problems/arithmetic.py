"""Generated sums, whose answers a reward can check."""

import json
import operator
from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import pydantic

from moe_transformer import Section, UserError, register
from moe_transformer.data import MaskedProblem, Tokenizer, shuffled

from .prompts import prompt_alone

_OPERATIONS = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
}
_MOST = 5120


@register.section("arithmetic")
class ArithmeticConfig(Section):
    operation: Literal["add", "subtract", "multiply"] = "add"
    """What is done with the two numbers."""
    digits: Annotated[int, pydantic.Field(ge=1, le=9)] = 2
    """The most that each number has."""
    template: Annotated[str, pydantic.Field(pattern=r"\{\}")] = "{}="
    """The prompt, in which {} stands for a question such as 12+7."""
    chat: bool = False
    """Whether the prompt is a user's message, and not a text to continue."""


@register.problem
class Arithmetic(MaskedProblem):
    """Generated rows of prompt and answer, such as 12+7= and 19, for GRPO."""

    sections = (ArithmeticConfig,)
    objective = "grpo"

    def splits(self) -> tuple[str, ...]:
        if self.path is not None:
            raise UserError("this problem is generated, and takes no --data.")
        return "train", "validation", "test"

    def examples(self, split: str) -> Iterator[tuple[None, str]]:
        """A tenth of the questions validate, and a tenth test. None is in two splits."""
        own = self.config[ArithmeticConfig]
        (sign, compute), numbers = _OPERATIONS[own.operation], 10**own.digits
        tenth = min(numbers**2, _MOST) // 10
        start, stop = {"validation": (0, 1), "test": (1, 2), "train": (2, 10)}[split]
        for pair in shuffled(range(start * tenth, stop * tenth), numbers**2, seed=0).tolist():
            a, b = divmod(pair, numbers)
            text = own.template.replace("{}", f"{a}{sign}{b}")
            prompt = [{"role": "user", "content": text}] if own.chat else text
            yield None, json.dumps({"prompt": prompt, "answer": str(compute(a, b))})

    def tokenize(self, text: str, tokenizer: Tokenizer) -> tuple[np.ndarray, bool]:
        return prompt_alone(json.loads(text), tokenizer)
