"""Padding changes no real output, loss, gradient or statistic."""

from moe_transformer.experiments.checker.documents import ROWS, Inputs
from moe_transformer.experiments.checker.failures import case
from moe_transformer.experiments.checker.passes import require_same_pass
from moe_transformer.experiments.checker.subject import Mode, Subject


def padding_blind(subject: Subject) -> None:
    documents = subject.documents()
    rows = documents.ragged()
    clean, dirty = documents.lay_out(rows), documents.lay_out(rows, garbage=True)
    for mode in (*subject.modes, subject.training):
        with case(str(mode)):
            _compare(subject, mode, clean, dirty, "when the padding's content did")

    # Not in training, where another shape draws other noise.
    length = documents.row_length - documents.block * -(-5 // documents.block)
    rows = [[documents.draw(length)] for _ in range(ROWS - 1)]
    tight, padded = documents.lay_out(rows, (len(rows), length)), documents.lay_out(rows)
    words = f"when a batch of {len(rows)} x {length} was padded to {ROWS} x {documents.row_length}"
    for mode in subject.modes:
        with case(str(mode)):
            _compare(subject, mode, tight, padded, words)


def _compare(subject: Subject, mode: Mode, first: Inputs, second: Inputs, when: str) -> None:
    a, b = subject.gradients(mode, first), subject.gradients(mode, second)
    require_same_pass(a, b, first, second, when)
