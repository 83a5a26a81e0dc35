"""Examples that can be read in any order, without holding them in memory."""

import abc
from typing import Any

Pair = tuple[Any, Any]
"""An input, or None, and a target."""


class Source(abc.ABC):
    """One split's examples, by index."""

    _is_hashed_whole = False
    """Whether its fingerprint is known to be a digest of every example."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Pair: ...

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Returns a readable line that changes when the examples do."""
