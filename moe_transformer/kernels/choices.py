"""The measured choice of kernel for each case, as the program that is being traced sees it.

A case is a text that names an operation, its shapes on one device, and that device.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

import jax

from moe_transformer.core.sharding import target_device
from moe_transformer.kernels.contest import Contest

_Lookup = Callable[[str, Callable[[], Contest]], str | None]
_lookup: contextvars.ContextVar[_Lookup] = contextvars.ContextVar("lookup", default=lambda *_: None)
_faults: dict[str, str] = {}


def chosen(case: str, contest: Callable[[], Contest]) -> str | None:
    """The candidate that won `contest()`, if it has been held."""
    return _lookup.get()(case, contest)


def using(choices: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    return _looking_up(lambda case, _: choices.get(case))


def fault_key(name: str, device_kind: str) -> str:
    return f"fault of {name} on {device_kind} under JAX {jax.__version__}"


def remember_faults(choices: Mapping[str, str]) -> None:
    """What failed at one shape is not taken unmeasured at another, in this whole process."""
    _faults.update({key: fault for key, fault in choices.items() if key.startswith("fault of ")})


def known_fault(name: str) -> str:
    return _faults.get(fault_key(name, target_device().kind), "")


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
