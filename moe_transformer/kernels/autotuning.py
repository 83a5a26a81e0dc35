"""Autotuning: checks the ways to compute one thing, and measures their memory and time."""

import contextlib
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from moe_transformer.core.errors import TrainingError
from moe_transformer.distributed import cluster

TOLERANCE = 0.06
"""Of each result's norm. Accelerators round even float32 operands, which flips a few ReLUs."""
EXACT_TOLERANCE = 1e-3
"""The same for float32 on a CPU."""
ROW_TOLERANCE = 0.5
"""Of one row's result. A few lost rows would hide in the norm of the whole."""
REPEATS = 5
HANG_SECONDS = 900
"""For one candidate, compiling included."""
_MIB = 2**20


class Benchmark(NamedTuple):
    """Functions of the same inputs. The last candidate is the portable one."""

    candidates: Mapping[str, Callable[..., Array]]
    reference: Callable[..., Array]
    inputs: Callable[[Array], tuple[Any, ...]]
    """From a random key."""
    checked: Any = True
    """A mask on the output. Elsewhere the reference may give anything, to save work."""
    on_mesh: bool = False
    """Whether it runs on the whole mesh, and not on one device."""
    is_differentiated: bool = True
    """Whether the backward pass is checked and timed too."""
    baseline: "Benchmark | None" = None
    """Something to time beside it, such as a dense FFN of the same FLOPs."""
    escape: str = ""
    """A sentence for a user whose device a candidate has taken down."""


class Outcome(NamedTuple):
    fault: str = ""
    """Why it cannot be used, as a clause."""
    is_wrong: bool = False
    """Whether that is a wrong result."""
    temporary_bytes: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        memory = f"{self.temporary_bytes / _MIB:,.0f} MiB of temporaries"
        return self.fault or f"takes {1e3 * self.seconds:.3g} ms and {memory}"


def run_benchmark(
    benchmark: Benchmark, options: Mapping[str, Any] | None = None
) -> dict[str, Outcome]:
    """Each candidate's outcome, under these compiler options.

    One that needs far more memory than the portable one is not run. One that hangs, or that
    leaves the device unusable, stops the program.
    """
    try:
        measure = _measurer(benchmark, options)
    except jax.errors.JaxRuntimeError as error:
        return dict.fromkeys(
            benchmark.candidates, Outcome(f"could not be checked ({cause(error)})")
        )
    outcomes, limit = {}, float("inf")
    for name, f in reversed(list(benchmark.candidates.items())):
        try:
            with _watchdog(f"the kernel {name} has hung for {HANG_SECONDS} s.{benchmark.escape}"):
                outcomes[name] = measure(f, limit)
        except Exception as error:  # Compilers and drivers raise many kinds.
            outcomes[name] = Outcome(f"did not compile or run ({cause(error)})")
            if not _devices_work():
                raise TrainingError(
                    f"the kernel {name} has left the device unusable until this process ends "
                    f"({cause(error)}).{benchmark.escape}"
                ) from error
        if len(outcomes) == 1 and not outcomes[name].fault:
            limit = 2 * outcomes[name].temporary_bytes + 256 * _MIB
    return {name: outcomes[name] for name in benchmark.candidates}


def run_everywhere(
    benchmark: Benchmark, mesh: Mesh, options: Mapping[str, Any]
) -> dict[str, Outcome]:
    """Returns each candidate's worst outcome on any process, so that all agree."""
    place = jax.set_mesh(mesh) if benchmark.on_mesh else jax.default_device(mesh.local_devices[0])
    with place, cluster.together():
        own = run_benchmark(benchmark, options)
    by_process = cluster.gather(own)
    worst = {}
    for name in benchmark.candidates:
        outcomes = [Outcome(*outcomes[name]) for outcomes in by_process]
        worst[name] = max(outcomes, key=lambda o: (o.is_wrong, o.fault, o.seconds))
    return worst


def _devices_work() -> bool:
    """After an illegal access, CUDA fails every later call, even a copy."""
    try:
        for device in jax.local_devices():
            np.asarray(jax.device_put(np.zeros(1, np.float32), device))
    except jax.errors.JaxRuntimeError:
        return False
    return True


@contextlib.contextmanager
def _watchdog(message: str) -> Iterator[None]:
    """Nothing interrupts a thread that waits for a device, so this ends the process."""

    def end() -> None:
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(1)

    (timer := threading.Timer(HANG_SECONDS, end)).start()
    try:
        yield
    finally:
        timer.cancel()


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _measurer(benchmark: Benchmark, options: Mapping[str, Any] | None) -> Callable[..., Outcome]:
    inputs = jax.jit(benchmark.inputs)(jax.random.key(0))

    def cotangents(*inputs: Any) -> tuple[Array, Array]:
        y = benchmark.reference(*inputs)
        dy = jax.random.normal(jax.random.key(1), y.shape, y.dtype) + jax.lax.full_like(y, 0)
        return dy, jnp.where(benchmark.checked, dy, 0)

    dy, checked_dy = jax.jit(cotangents)(*inputs) if benchmark.is_differentiated else (None, None)
    right = jax.jit(_passes(benchmark.reference))(inputs, checked_dy)
    is_exact = all(a.dtype != jnp.bfloat16 for a in jax.tree.leaves(inputs))
    is_exact &= jax.default_backend() == "cpu"
    tolerance = EXACT_TOLERANCE if is_exact else TOLERANCE

    def measure(f: Callable[..., Array], limit: float) -> Outcome:
        program: Any = jax.jit(_passes(f)).lower(inputs, dy).compile(dict(options or {}))
        if (needed := program.memory_analysis().temp_size_in_bytes) > limit:
            return Outcome(f"needs {needed / _MIB:,.0f} MiB of temporaries", False, needed)
        error, loses_rows = _errors(program(inputs, checked_dy), right, benchmark.checked)
        if not error <= tolerance:
            return Outcome(f"disagrees with the reference by {error:.1%}", True, needed)
        if loses_rows:
            return Outcome("disagrees with the reference on some tokens", True, needed)
        return Outcome("", False, needed, median_seconds(lambda: program(inputs, dy)))

    return measure


def winner(outcomes: Mapping[str, Outcome]) -> str | None:
    """The fastest of those that are right."""
    sound = [name for name, outcome in outcomes.items() if not outcome.fault]
    return min(sound, key=lambda name: outcomes[name].seconds, default=None)


def median_seconds(run: Callable[[], Any]) -> float:
    """Of a function that has run before."""

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def _passes(f: Callable[..., Array]) -> Callable[..., list[Array]]:
    """The output and, given a cotangent, the gradients."""

    def passes(inputs: tuple[Any, ...], dy: Array | None) -> list[Array]:
        if dy is None:
            return [f(*inputs)]
        y, vjp = jax.vjp(f, *inputs)
        return [y, *(a for a in jax.tree.leaves(vjp(dy)) if a.dtype != jax.float0)]

    return passes


@jax.jit
def _errors(got: list[Array], right: list[Array], checked: Any) -> tuple[Array, Array]:
    """The largest error over its result's norm, and whether any token's is far off."""
    is_finite = jnp.isfinite(got[0]).all()
    got, right = ([jnp.where(checked, y, 0), *grads] for y, *grads in (got, right))
    shares, loses_rows = [], jnp.bool(False)
    # A gradient that should be 0 is judged on the scale of the output.
    floor = 1e-6 * (right[0].astype(jnp.float32) ** 2).sum() + 1e-30
    for index, (ours, theirs) in enumerate(zip(got, right, strict=True)):
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        errors, sizes = (((a * a).sum(-1)) for a in (ours - theirs, theirs))
        shares.append((errors.sum() / sizes.sum().clip(floor)) ** 0.5)
        if index < 2:  # The output and the first gradient have a row for each token.
            usual = sizes.sum().clip(floor) / (sizes > 0).sum().clip(1)
            loses_rows |= (errors > ROW_TOLERANCE**2 * jnp.maximum(sizes, usual)).any()
    return jnp.where(is_finite, jnp.stack(shares).max(), jnp.nan), loses_rows
