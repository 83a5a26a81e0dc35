"""The last step in building a model: finding the repeated blocks, and stacking their weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from moe_transformer.core.config import Experiment
from moe_transformer.core.parameters import STACKED, arrays, path_of
from moe_transformer.models.repeats import Block, Repeats, part_names
from moe_transformer.models.rules import RulesConfig
from moe_transformer.models.settings import ModelConfig
from moe_transformer.models.stack import Stack

MAX_PERIOD = 64


def stack_repeats(model: nnx.Module, config: Experiment, stages: int = 1) -> None:
    """Puts a `Repeats` in the place of each run of equal blocks, in every stack of the model.

    Stages need some, so if no run reaches `model.scan_repeats`, they take the longest.
    """
    stacks = [(keys, part) for keys, part in nnx.iter_modules(model) if isinstance(part, Stack)]
    # The outer ones come first. They copy their repeats, so a stack inside one stays as it is.
    stacks.sort(key=lambda item: len(item[0]))
    kinds = [_kinds(stack, path_of(keys), config[RulesConfig]) for keys, stack in stacks]
    least = config[ModelConfig].scan_repeats
    if stages > 1:
        longest = max((len(run) for own in kinds for run in find_repeats(own, 2)), default=0)
        least = max(min(least, longest), 2)
    for (_, stack), own in zip(stacks, kinds, strict=True):
        for run in find_repeats(own, least):
            if len(run) > 1:
                repeats = Repeats([stack.blocks[r.start : r.stop] for r in run], vars(stack))
                for name in (name for names in repeats.names for name in names):
                    delattr(stack, name)
                setattr(stack, STACKED + repeats.blocks[0][0], repeats)


def _kinds(stack: Stack, prefix: str, rules: RulesConfig) -> list[Any]:
    forms = [_form(stack, prefix, block, rules) for block in stack.blocks]
    return list(zip(stack.specs, forms, strict=True))


def _form(stack: Stack, prefix: str, block: Block, rules: RulesConfig) -> list[Any]:
    """Returns what equal blocks must share besides their text: all their attributes, since one
    module stands for them. A stacked array also has one dtype, and trains or not as a whole."""
    form: list[Any] = []
    for name in part_names(block):
        form.append(jax.tree.structure(getattr(stack, name)))
        for path, array in arrays(getattr(stack, name)).items():
            is_frozen = rules.value("freeze", f"{prefix}/{name}/{path}")
            form.append((path, array.shape, array.dtype, is_frozen))
    return form


def find_repeats(blocks: Sequence[Any], least: int) -> Iterator[tuple[range, ...]]:
    """Splits the blocks into runs: `least` or more equal ranges of them, or else a single block."""

    def repeats(start: int, period: int) -> tuple[range, ...]:
        stop = start + period
        while blocks[stop : stop + period] == blocks[start : start + period]:
            stop += period
        return tuple(range(i, i + period) for i in range(start, stop, period))

    start = 0
    while start < len(blocks):
        periods = range(1, min(MAX_PERIOD, (len(blocks) - start) // least) + 1)
        runs = [run for period in periods if len(run := repeats(start, period)) >= least]
        run = max(runs, key=lambda run: run[-1].stop, default=(range(start, start + 1),))
        yield run
        start = run[-1].stop
