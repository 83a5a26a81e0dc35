"""Before an accelerator's kernel is used unmeasured, it must pass a small case on the device."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from moe_transformer.core.sharding import target_device

_log = logging.getLogger(__name__)


def self_test(test: Callable[..., str], *case: Any) -> str:
    """The fault that `test(*case)` finds, once. A device that is only compiled for shows none."""
    return _run_once(test, *case) if target_device().is_attached else ""


@functools.cache
def warn_once(message: str) -> None:
    _log.warning(message)


@functools.cache
def _run_once(test: Callable[..., str], *case: Any) -> str:
    """In a thread of its own, where the caller's trace and mesh do not apply."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(test, *case).result()
