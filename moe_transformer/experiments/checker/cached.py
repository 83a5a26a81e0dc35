"""Prefill and token-by-token decoding give the full pass's outputs."""

from collections.abc import Sequence

import jax
import numpy as np

from moe_transformer.experiments.checker.documents import ROWS, Inputs
from moe_transformer.experiments.checker.failures import Broken, case, differs, require_same
from moe_transformer.experiments.checker.subject import Mode, Subject
from moe_transformer.layers import State

Call = tuple[int, np.ndarray]
"""The length of a call's arrays, and how many real tokens each row has in them."""
_STEPS, _CHUNKS = 32, 8
"""The most calls that follow a prefill."""


def cached_equals_full(subject: Subject) -> None:
    documents = subject.documents()
    length = documents.length
    rows = [[documents.draw(length)] for _ in range(ROWS)]
    clean, dirty = documents.lay_out(rows), documents.lay_out(rows, garbage=True)
    expected_BxLxO = subject.outputs(Mode(), clean)[:, :length]
    # Every prefill has this one shape, which is longer than two of any window.
    wide = length - documents.block

    def decode(words: str, calls: list[Call], each_row: Sequence[str] = ()) -> None:
        with case(words):
            outputs = _decode(subject, dirty, length, calls)
        for row, found_LxO in enumerate(outputs):
            with case(each_row[row] if each_row else words):
                expected_LxO = expected_BxLxO[row, : len(found_LxO)]
                require_same(expected_LxO, found_LxO, "differs from the full pass")

    one_B = np.ones(ROWS, int)
    decode("decoding token by token", [(1, one_B)] * length)

    with case(str(mode := Mode(dtype="bfloat16"))):
        before, after = subject.state_shapes(mode, clean.chunk(0 * one_B, one_B, 1))
        if before != after:
            raise Broken("a step changed the state's shape or dtype, which a decoding loop cannot")

    lengths = sorted({2, 3, wide, *documents.edges(), 2 * documents.block + 1})
    for start in range(0, len(lengths), ROWS):
        counts_B = np.resize(lengths[start : start + ROWS], ROWS)
        prompts = [f"with a prompt of length {count} padded to {wide}" for count in counts_B]
        decode("decoding after a prefill", [(wide, counts_B)] + [(1, one_B)] * _STEPS, prompts)

    block = documents.block
    for counts_B in np.array([[2, 3, 5, block + 1], [wide, wide - 1, block, 7]]):
        # The first chunk is short, so that the later ones start inside a block.
        prompts = [f"prefilling 1 token and then chunks of {count}" for count in counts_B]
        decode("prefilling in chunks", [(wide, one_B)] + [(wide, counts_B)] * _CHUNKS, prompts)

    nothing_B = np.zeros(ROWS, int)
    prompts_B = np.array([0, 1, block + 1, wide])
    prefill = dirty.chunk(nothing_B, prompts_B, wide)
    _, before = subject.extend(prefill, subject.init_state(prefill, length))
    for size in (1, wide):
        _require_unchanged(
            before, subject.extend(dirty.chunk(prompts_B, nothing_B, size), before)[1]
        )


def _decode(subject: Subject, inputs: Inputs, length: int, calls: list[Call]) -> list[np.ndarray]:
    """Each row's outputs, as far as `calls` take it. A row that has ended gets padding."""
    pieces: list[list[np.ndarray]] = [[] for _ in range(ROWS)]
    done_B, state = np.zeros(ROWS, int), None
    for size, counts_B in calls:
        counts_B = np.minimum(counts_B, length - done_B)
        if not counts_B.any():
            break
        chunk = inputs.chunk(done_B, counts_B, size)
        y_BxLxO, state = subject.extend(
            chunk, state if done_B.any() else subject.init_state(chunk, length)
        )
        for row, count in enumerate(counts_B):
            pieces[row].append(y_BxLxO[row, :count])
        done_B = done_B + counts_B
    return [np.concatenate(row) for row in pieces]


def _require_unchanged(before: State, after: State) -> None:
    leaves = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    for (path, old), new in leaves:
        # A running maximum may start at -inf, which no tolerance can compare.
        if differs(*(np.nan_to_num(np.asarray(a), posinf=0, neginf=0) for a in (old, new))).any():
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise Broken(f"the state {name} changed in a call that held only padding")
