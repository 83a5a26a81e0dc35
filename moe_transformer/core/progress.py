"""Shows on stderr how a long job is going. A short one shows nothing."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

SECONDS = 10.0


def progress(
    job: str, unit: str, items: Iterable[Any] | None = None, total: float | None = None
) -> Any:
    """Returns a bar that counts `items` as they are taken, or else what `update(n)` adds."""
    is_wanted = logging.getLogger(__name__).isEnabledFor(logging.INFO)
    return tqdm(
        items,
        desc=job,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        delay=SECONDS,
        mininterval=SECONDS,
        disable=not is_wanted,
    )
