"""A document's outputs do not depend on its neighbours, its row or the length of the arrays."""

import itertools

import numpy as np

from moe_transformer.experiments.checker.documents import ROWS, Document, Documents
from moe_transformer.experiments.checker.failures import case, require_same
from moe_transformer.experiments.checker.subject import Mode, Subject

_COMPARED = 4
"""Of a row's many short documents, the last are the first to find a buffer full."""


def packing_blind(subject: Subject) -> None:
    documents = subject.documents()
    for mode in (*subject.modes, subject.training):
        for lengths in _packings(documents):
            with case(str(mode)):
                _unpack(subject, mode, documents, [documents.draw(n) for n in lengths])


def _packings(documents: Documents) -> list[list[int]]:
    """The lengths of the documents in some full rows."""
    block, room = documents.block, documents.row_length
    sizes = [size for size in documents.block_sizes if size > 1]
    unaligned = [n for n in range(1, room - 2) if all(n % size for size in sizes)]
    offsets = {
        min(unaligned, key=lambda n: abs(n - near)) for near in (1, 3, block + 1, room // 2 + 1)
    }
    short = [1, 2, 3] * (room // 6)
    return [*([offset, room - offset - 2, 2] for offset in sorted(offsets)), short]


def _unpack(subject: Subject, mode: Mode, documents: Documents, row: list[Document]) -> None:
    def outputs(row: list[Document]) -> np.ndarray:
        return subject.outputs(mode, documents.lay_out([row]))[0]

    packed_LxO = outputs(row)
    starts = itertools.accumulate(map(len, row), initial=0)
    for document, start in list(zip(row, starts, strict=False))[-_COMPARED:]:
        place = slice(start, start + len(document))
        which = f"of a document of length {len(document)} at offset {start}"
        if mode.train:  # Noise follows the slot, so the document stays and its neighbours change.
            others = [d if d is document else documents.draw(len(d)) for d in row]
            expected_LxO, words = outputs(others)[place], "changed when its neighbours did"
        else:
            expected_LxO, words = outputs([document])[: len(document)], "changed when it was packed"
        require_same(expected_LxO, packed_LxO[place], f"{which} {words}")


def batch_blind(subject: Subject) -> None:
    documents = subject.documents()
    length = documents.length
    rows, others = ([[documents.draw(length)] for _ in range(ROWS)] for _ in range(2))
    empty: list[list[Document]] = [[] for _ in range(ROWS)]
    for mode in (*subject.modes, subject.training):
        with case(str(mode)):
            expected_BxLxO = subject.outputs(mode, documents.lay_out(rows))[:, :length]
            for row in range(ROWS):
                changes = {
                    "the other rows did": (others, row),
                    "the other rows became padding": (empty, row),
                }
                if not mode.train:  # Noise follows the row.
                    changes["it moved to another row"] = (empty, (row + 1) % ROWS)
                for words, (companions, to) in changes.items():
                    batch = [*companions[:to], rows[row], *companions[to + 1 :]]
                    found_LxO = subject.outputs(mode, documents.lay_out(batch))[to, :length]
                    require_same(
                        expected_BxLxO[row], found_LxO, f"of row {row} changed when {words}"
                    )


def any_length(subject: Subject) -> None:
    documents = subject.documents()
    for length, mode in itertools.product(documents.edges(), subject.modes):
        rows = [[documents.draw(length)] for _ in range(ROWS)]
        with case(str(mode)), case(f"at length {length}"):
            found_BxLxO = subject.outputs(mode, documents.lay_out(rows, (ROWS, length)))
            expected_BxLxO = subject.outputs(mode, documents.lay_out(rows))[:, :length]
            for expected, found in zip(expected_BxLxO, found_BxLxO, strict=True):
                require_same(expected, found, "differs from the same document in a padded row")
