"""How outputs are chosen."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from moe_transformer.core.errors import UserError
from moe_transformer.core.tasks import Image, Task
from moe_transformer.decoding.sampling import Sampler

MAX_BEAM = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """docs/decoding.md explains each."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beam: int = 1
    length_penalty: float = 0.6
    seed: int = 0
    stop: str | Sequence[str] = ()
    batch_size: int = 16
    refill: bool = True

    def __post_init__(self) -> None:
        for name, least in (("max_new_tokens", 0), ("batch_size", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and not least <= value < 2**32:
                flag = name.replace("_", "-")
                raise UserError(f"{flag} is {value}: use {least} or more, below 2**32.")
        if not 1 <= self.beam <= MAX_BEAM:
            raise UserError(f"the beam is {self.beam}: use 1 to {MAX_BEAM:,}.")
        if not 0 <= self.length_penalty < math.inf:
            raise UserError(f"length-penalty is {self.length_penalty}: use 0 or above.")
        if not all(isinstance(text, str) and text for text in self.stops):
            raise UserError(f"stop is {self.stop!r}: use texts that are not empty.")
        if self.beam > 1 and (self.temperature or self._truncates):
            raise UserError("a beam search draws nothing: it takes no temperature, top-k or top-p.")

    def sampler(self, task: Task) -> Sampler:
        """By default it draws continuations and images, and answers the rest greedily."""
        draws = task.inputs is None or isinstance(task.targets, Image) or self._truncates
        temperature = float(draws) if self.temperature is None else self.temperature
        return Sampler.of(temperature, self.top_k, self.top_p)

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def _truncates(self) -> bool:
        return self.top_k is not None or self.top_p is not None


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt with options of its own. One that is None is the call's."""

    prompt: Any
    _: dataclasses.KW_ONLY
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    """With its own, its draws do not depend on its place among the prompts."""
    stop: str | Sequence[str] | None = None

    def options(self, usual: Options) -> Options:
        own = {k: v for k, v in vars(self).items() if k != "prompt" and v is not None}
        return dataclasses.replace(usual, **own)
