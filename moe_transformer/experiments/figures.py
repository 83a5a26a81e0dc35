"""Figures that need no display, and that take a user's text as it is."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextlib.contextmanager
def panels(
    count: int, columns: int, size: tuple[float, float] = (4, 3), **options: Any
) -> Iterator[tuple["Figure", list[Any]]]:
    """A figure and its `count` axes, each of `size` inches. Save it inside the block."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    style |= {"pdf.fonttype": 42}  # Publishers refuse the default, which is Type 3.
    rows, columns = -(-count // columns), min(count, columns)
    with matplotlib.rc_context(style):
        figure = Figure((size[0] * columns, size[1] * rows), dpi=110, layout="constrained")
        axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
        for spare in axes[count:]:
            spare.remove()
        yield figure, axes[:count]
