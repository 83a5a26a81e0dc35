"""A comparison or a ladder as plain text, Markdown, LaTeX or CSV. Users' text stays text."""

import csv
import io
import json
import re
from typing import Any

from moe_transformer.experiments.comparisons.cells import numbers, table
from moe_transformer.experiments.comparisons.comparison import Comparison
from moe_transformer.experiments.comparisons.ladder import Ladder

_LATEX = {
    **{c: "\\" + c for c in "#$%&_{}"},
    **{c: "{" + c + "}" for c in "[]*-"},  # After a line break, these would be its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}


def as_text(found: Comparison | Ladder) -> str:
    cells, notes = table(found)
    rows = [[printable(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *map(printable, notes)])


def as_markdown(found: Comparison | Ladder) -> str:
    cells, notes = table(found)
    head, *rows = ([_escaped(cell) for cell in row] for row in cells)
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([*lines, "", *(f"- {_escaped(note)}" for note in notes)])


def as_latex(found: Comparison | Ladder) -> str:
    """A `tabular` that needs no package, with the notes as comments."""
    cells, notes = table(found)
    escapes = str.maketrans(_LATEX)
    head, *rows = (
        " & ".join(printable(c).translate(escapes) for c in row) + r" \\" for row in cells
    )
    lines = [r"\begin{tabular}{" + "l" * len(cells[0]) + "}", r"\hline", head, r"\hline", *rows]
    # TeX reads ^^M as the end of a line, and so of a comment.
    comments = (f"% {printable(note).replace('^^', '^ ^')}" for note in notes)
    return "\n".join([*lines, r"\hline", r"\end{tabular}", *comments])


def as_csv(found: Comparison | Ladder) -> str:
    """Numbers are whole, and no text can be taken for a formula."""
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [*map(_inert, row)] for row in numbers(found)
    )
    return text.getvalue().removesuffix("\n")


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, list | dict) else value
    return f"'{printable(value)}" if value.lstrip()[:1] in tuple("=+-@") else printable(value)


def printable(text: str) -> str:
    """A setting or a path must not steer the terminal, or break a row."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", printable(text))
