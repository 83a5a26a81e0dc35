"""Prefill and token-by-token decoding give the full pass's outputs."""

import itertools
from collections.abc import Iterable

import jax
import numpy as np

from moe_transformer.experiments.checker.documents import ROWS, Inputs
from moe_transformer.experiments.checker.failures import Broken, case, differs, require_same
from moe_transformer.experiments.checker.subject import Mode, Subject
from moe_transformer.layers import State

Call = tuple[int, np.ndarray]
"""The length of a call's arrays, and how many real tokens each row has in them."""


def cached_equals_full(subject: Subject) -> None:
    documents = subject.documents()
    length = documents.length
    rows = [[documents.draw(length)] for _ in range(ROWS)]
    clean, dirty = documents.lay_out(rows), documents.lay_out(rows, garbage=True)
    expected_BxLxO = subject.outputs(Mode(), clean)[:, :length]
    # Every prefill has this one shape, which is longer than two of any window.
    wide = length - documents.block

    def decode(words: str, prompts: list[str], calls: Iterable[Call]) -> None:
        with case(words):
            found_BxLxO = _decode(subject, dirty, length, calls)
        for expected, found, prompt in zip(expected_BxLxO, found_BxLxO, prompts, strict=True):
            with case(prompt or words):
                require_same(expected, found, "differs from the full pass")

    steps = itertools.repeat((1, np.ones(ROWS, int)))
    decode("decoding token by token", [""] * ROWS, steps)

    lengths = sorted({2, 3, wide, *documents.edges(), 2 * documents.block + 1})
    for start in range(0, len(lengths), ROWS):
        counts_B = np.resize(lengths[start : start + ROWS], ROWS)
        prompts = [f"with a prompt of length {count} padded to {wide}" for count in counts_B]
        decode("decoding after a prefill", prompts, itertools.chain([(wide, counts_B)], steps))

    for counts_B in np.array(
        [[2, 3, 5, documents.block + 1], [wide, wide - 1, documents.block, 7]]
    ):
        # The first chunk is short, so that the later ones start inside a block.
        calls = itertools.chain([(wide, np.ones(ROWS, int))], itertools.repeat((wide, counts_B)))
        prompts = [f"prefilling 1 token and then chunks of {count}" for count in counts_B]
        decode("prefilling in chunks", prompts, calls)

    nothing_B = np.zeros(ROWS, int)
    prompts_B = np.array([0, 1, documents.block + 1, wide])
    prefill = dirty.chunk(nothing_B, prompts_B, wide)
    _, before = subject.extend(prefill, subject.init_state(prefill, length))
    for size in (1, wide):
        _require_unchanged(
            before, subject.extend(dirty.chunk(prompts_B, nothing_B, size), before)[1]
        )


def _decode(subject: Subject, inputs: Inputs, length: int, calls: Iterable[Call]) -> np.ndarray:
    """The outputs of whole documents, fed by `calls`. A row that has ended gets padding."""
    outputs_BxLxO = np.zeros_like(inputs.probe[:, :length])
    done_B, state = np.zeros(ROWS, int), None
    for size, counts_B in calls:
        counts_B = np.minimum(counts_B, length - done_B)
        if not counts_B.any():
            break
        chunk = inputs.chunk(done_B, counts_B, size)
        y_BxLxO, state = subject.extend(
            chunk, state if done_B.any() else subject.init_state(chunk, length)
        )
        for row, (done, count) in enumerate(zip(done_B, counts_B, strict=True)):
            outputs_BxLxO[row, done : done + count] = y_BxLxO[row, :count]
        done_B = done_B + counts_B
    return outputs_BxLxO


def _require_unchanged(before: State, after: State) -> None:
    leaves = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in leaves:
        # A running maximum may start at -inf, which no tolerance can compare.
        if differs(*(np.nan_to_num(np.asarray(a), posinf=0, neginf=0) for a in (old, new))).any():
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise Broken(f"the state {name} changed in a call that held only padding")
