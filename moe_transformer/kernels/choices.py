"""The measured choice of kernel for each case, as the program that is being traced sees it.

A case is a text that names an operation, its shapes on one device, and that device.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

from moe_transformer.kernels.contest import Contest

_Lookup = Callable[[str, Callable[[], Contest]], str | None]
_lookup: contextvars.ContextVar[_Lookup] = contextvars.ContextVar("lookup", default=lambda *_: None)


def chosen(case: str, contest: Callable[[], Contest]) -> str | None:
    """The candidate that won `contest()`, if it has been held."""
    return _lookup.get()(case, contest)


def using(choices: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    return _looking_up(lambda case, _: choices.get(case))


def contests_in(trace: Callable[[], object]) -> dict[str, Contest]:
    """By case, those that a function asks about as it traces."""
    found: dict[str, Contest] = {}
    with _looking_up(lambda case, contest: found.update({case: contest()})):
        trace()
    return found


@contextlib.contextmanager
def _looking_up(lookup: _Lookup) -> Iterator[None]:
    token = _lookup.set(lookup)
    try:
        yield
    finally:
        _lookup.reset(token)
