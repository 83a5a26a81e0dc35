"""Turns a problem's values into tokens with named fields, through the hooks that it has."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from moe_transformer.core.batch import Batch
from moe_transformer.core.errors import UserError, suggest
from moe_transformer.core.tasks import Image, Label, Modality, Task
from moe_transformer.data.examples.sources import require_valid
from moe_transformer.data.packing import MASK, NOTHING, Example
from moe_transformer.data.source import Pair
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

Fields = Mapping[str, npt.ArrayLike]
Tokenized = tuple[npt.ArrayLike, npt.ArrayLike] | Fields | list[Fields]


def encode(value: Any, modality: Modality | None, tokenizer: Tokenizer, where: str) -> np.ndarray:
    """Returns a text's ids, a class's number, or an image under a first axis of 1."""
    if isinstance(modality, Label):
        if value not in modality.names:
            hint = suggest(value, modality.names)
            raise UserError(f"{where}: {value!r} is not one of this run's classes. {hint}")
        return np.array([modality.names.index(value)], np.int32)
    if isinstance(modality, Image):
        return value[None]
    return tokenizer.encode(value) if modality else NOTHING


def field_types(declared: Mapping[str, type], problem: str) -> dict[str, np.dtype]:
    """Returns the type that each of a problem's fields has in a batch."""
    dtypes = {int: np.dtype(np.int32), float: np.dtype(np.float32), bool: np.dtype(bool)}
    for name, kind in declared.items():
        if name in (*Batch.__annotations__, MASK) or not re.fullmatch(r"\w+", name):
            raise UserError(f"{problem} cannot name a field {name!r}. Choose another name.")
        if kind not in dtypes:
            raise UserError(f"the field {name} of {problem} is {kind}. Use int, float or bool.")
    return {name: dtypes[kind] for name, kind in declared.items()}


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A problem's `tokenize` and `rearrange`, or None for one that it lacks."""

    task: Task
    tokenize: Callable[[str, Tokenizer], Tokenized] | None
    rearrange: Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]] | None
    fields: Mapping[str, np.dtype]
    """Those that `tokenize` gives besides the mask."""

    def encoded(self, pair: Pair, tokenizer: Tokenizer, where: str) -> Example:
        inputs, targets = pair
        require_valid(inputs, self.task.inputs, where)
        require_valid(targets, self.task.targets, where)
        if not self.tokenize:
            inputs = encode(inputs, self.task.inputs, tokenizer, where)
            return Example(inputs, encode(targets, self.task.targets, tokenizer, where))
        try:
            tokenized = self.tokenize(targets, tokenizer)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        sequences = [self._checked(fields, where) for fields in _sequences(tokenized, where)]
        joined = {name: np.concatenate([s[name] for s in sequences]) for name in sequences[0]}
        if not joined[MASK].any():
            raise UserError(f"{where} needs an id to learn after the first. Check its mask.")
        ends = np.cumsum([len(sequence["tokens"]) for sequence in sequences])
        return Example(NOTHING, joined.pop("tokens"), joined, ends[:-1])

    def rearranged(self, example: Example, seed: int, where: str) -> Example:
        """Returns the example as it is at the visit of this seed."""
        if not self.rearrange:
            return example
        inputs, targets, fields, starts = example
        if not fields:  # A problem may change the arrays in place.
            return Example(*self.rearrange(inputs.copy(), targets.copy(), seed % 2**32))
        if self.fields or len(starts):
            raise UserError(
                f"{where} has fields or several sequences, which `rearrange` cannot move."
            )
        _, signed = self.rearrange(NOTHING, np.where(fields[MASK], targets, ~targets), seed % 2**32)
        return Example(NOTHING, np.maximum(signed, ~signed), {MASK: signed >= 0})

    @property
    def example_fields(self) -> dict[str, np.dtype]:
        """The type of each field of an encoded example, in their order."""
        return {MASK: np.dtype(bool), **self.fields} if self.tokenize else {}

    def _checked(self, fields: Fields, where: str) -> dict[str, np.ndarray]:
        """Returns one sequence's tokens, mask and fields, each with a value for every token."""
        dtypes = {"tokens": np.dtype(np.int32), **self.example_fields}
        if fields.keys() != dtypes.keys():
            raise UserError(
                f"{where} has {', '.join(fields) or 'no fields'}, and needs {', '.join(dtypes)}. "
                "Declare each field besides tokens and mask in the problem's `fields`."
            )
        shape = np.shape(fields["tokens"])
        if len(shape) != 1 or shape[0] < 2:
            raise UserError(f"{where} needs a list of two or more ids, as the first is no target.")
        arrays = {}
        for name, dtype in dtypes.items():
            values = np.asarray(fields[name])
            is_castable = name in ("tokens", MASK) or np.can_cast(values.dtype, dtype, "same_kind")
            if values.shape not in ((), shape) or not is_castable:
                raise UserError(
                    f"{where} needs a {name} of type {dtype} for each of its {shape[0]} ids, or "
                    f"one for all. It has {values.dtype} of shape {values.shape}."
                )
            arrays[name] = np.full(shape, values, dtype)
        arrays[MASK][0] = False
        return arrays


def _sequences(tokenized: Any, where: str) -> Sequence[Fields]:
    if isinstance(tokenized, Mapping):
        return [tokenized]
    if isinstance(tokenized, Sequence) and tokenized:
        if all(isinstance(fields, Mapping) for fields in tokenized):
            return tokenized
        if len(tokenized) == 2:
            return [{"tokens": tokenized[0], MASK: tokenized[1]}]
    raise UserError(f"{where}: `tokenize` must give (ids, mask), a dict, or a list of dicts.")
