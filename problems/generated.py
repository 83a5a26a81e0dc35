"""Problems that need no data, for seeing whether a model can learn at all."""

import hashlib
import string
from collections.abc import Callable
from typing import Annotated, Self

import pydantic

from moe_transformer import Section, UserError, register
from moe_transformer.data import ExampleProblem, Source

_Length = Annotated[int, pydantic.Field(ge=1, le=2**20)]
_SIZES = {"train": 10**7, "validation": 1000, "test": 1000}


@register.section("generated")
class GeneratedConfig(Section):
    min_length: _Length = 1
    """The fewest symbols in an input."""
    max_length: _Length = 20
    """The most. Every length between the two is as likely."""
    alphabet: Annotated[str, pydantic.Field(min_length=1, max_length=256)] = string.ascii_lowercase
    """The symbols."""

    @pydantic.model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.min_length > self.max_length:
            raise ValueError("generated.min_length is above generated.max_length.")
        return self


class _Strings(Source):
    """Drawn by a hash, which unlike a library's generator is the same in every version."""

    def __init__(self, config: GeneratedConfig, split: str, target: Callable[[str], str]) -> None:
        self._config, self._split, self._target = config, split, target

    def __len__(self) -> int:
        return _SIZES[self._split]

    def __getitem__(self, index: int) -> tuple[str, str]:
        config, draws = self._config, hashlib.shake_128(f"{self._split} {index}".encode())
        lengths = range(config.min_length, config.max_length + 1)
        length = lengths[int.from_bytes(draws.digest(8)) % len(lengths)]
        text = "".join(
            config.alphabet[b % len(config.alphabet)] for b in draws.digest(8 + length)[8:]
        )
        return text, self._target(text)

    def fingerprint(self) -> str:
        return (
            f"{len(self):,} strings with {self._config}, in which abc gives {self._target('abc')}"
        )


@register.problem
class Copy(ExampleProblem):
    """Random strings, each its own target."""

    sections = (GeneratedConfig,)
    metrics = ("exact_match",)

    def splits(self) -> tuple[str, ...]:
        if self.path is not None:
            raise UserError("this problem is generated, and takes no --data.")
        return tuple(_SIZES)

    def examples(self, split: str) -> Source:
        return _Strings(self.config[GeneratedConfig], split, self.target)

    def target(self, text: str) -> str:
        return text


@register.problem
class Reverse(Copy):
    """Random strings, to be written backwards."""

    def target(self, text: str) -> str:
        return text[::-1]
