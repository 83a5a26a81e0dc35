"""Compiles for a quick start. The checker's programs are small, and run only a few times."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_CPU_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}


def quick_jit(function: Callable[..., Any]) -> Any:
    """`jax.jit`, with the first argument static."""
    return jax.jit(function, static_argnums=0, compiler_options=_options())


@functools.cache
def _options() -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    return {name: value for name, value in _CPU_OPTIONS.items() if _known({name: value})}


def _known(option: dict[str, Any]) -> bool:
    """XLA's options come and go between versions."""
    try:
        jax.jit(lambda: None).lower().compile(option)
    except jax.errors.JaxRuntimeError:
        return False
    return True
