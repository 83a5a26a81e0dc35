"""Changing a later token changes no earlier output."""

from moe_transformer.experiments.checker.documents import ROWS, Documents
from moe_transformer.experiments.checker.failures import Broken, case, first_change
from moe_transformer.experiments.checker.subject import Mode, Subject

_SHORT = 64
"""A document up to this long is cut at every token, in every row."""


def causal(subject: Subject) -> None:
    for mode in (Mode(), Mode(train=True)):
        with case(str(mode)):
            _search(subject, mode)


def _search(subject: Subject, mode: Mode) -> None:
    documents = subject.documents()
    length = documents.length
    originals = [documents.draw(length) for _ in range(ROWS)]
    other = documents.draw(length)
    expected_BxLxO = subject.outputs(mode, documents.lay_out([[d] for d in originals]))

    def leak(row: int, start: int, stop: int) -> int | None:
        # One row at a time, or a leak between rows would be blamed on causality.
        rows = [[d.changed(start, stop, other) if i == row else d] for i, d in enumerate(originals)]
        found_BxLxO = subject.outputs(mode, documents.lay_out(rows))
        return first_change(expected_BxLxO[row, :start], found_BxLxO[row, :start])

    # A whole suffix is likelier than one token to tip a count or a sort. Then narrow it down.
    for row, cut in _cuts(documents):
        if (position := leak(row, cut, length)) is None:
            continue
        for token in range(cut, length):
            if (earlier := leak(row, token, token + 1)) is not None:
                raise Broken(f"position {earlier} changed when token {token} did")
        raise Broken(f"position {position} changed when the tokens from {cut} on did")


def _cuts(documents: Documents) -> list[tuple[int, int]]:
    if documents.length <= _SHORT:
        return [(row, cut) for cut in range(1, documents.length) for row in range(ROWS)]
    cuts = sorted({*range(1, 9), *documents.edges(blocks=3)})
    return [(i % ROWS, cut) for i, cut in enumerate(cuts)]
