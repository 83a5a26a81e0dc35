"""Chooses among the kernels that can compute one operation."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

from moe_transformer.core.errors import TrainingError
from moe_transformer.core.sharding import Device, target_device
from moe_transformer.kernels.autotuning import Benchmark, Outcome, run_benchmark, winner

_log = logging.getLogger(__name__)
Measure = Callable[[Benchmark], Mapping[str, Outcome]]


class Spec:
    """An operation at its shapes on one device. A subclass is a frozen dataclass."""

    operation: ClassVar[str]
    remedy: ClassVar[str]
    """What to do if the kernel that a setting names does not work."""
    surest: ClassVar[str]
    """The setting under which no other kernel than the plainest is tried."""

    def candidates(self, device: Device) -> list[str]:
        """Returns the kernels that the settings allow here, best first and the surest last."""
        raise NotImplementedError

    def benchmark(self, names: Sequence[str]) -> Benchmark:
        raise NotImplementedError

    def guarded_benchmark(self, names: Sequence[str]) -> Benchmark:
        return self.benchmark(names)._replace(escape=f" To avoid it, add --set {self.surest}.")

    def fields(self) -> dict[str, Any]:
        """Returns JSON values that tell it from any other spec of its operation."""
        raise NotImplementedError

    def needs_measuring(self, name: str, device: Device) -> bool:
        """Whether this kernel may be slow or refused here, and so is taken only if it has won."""
        return False

    def test_cases(self, name: str) -> Iterator["Spec"]:
        """Small ones that this kernel must pass on the device before it is taken unmeasured."""
        return iter(())

    def __str__(self) -> str:
        return f"{self.operation}: {', '.join(f'{k}={v}' for k, v in self.fields().items())}"


class Choice(NamedTuple):
    kernel: str
    faults: Mapping[str, str] = {}
    """The candidates that measuring showed to be unsafe at any shape, each with the reason."""


def choose(
    spec: Spec,
    device: Device,
    *,
    faulty: Collection[str] = (),
    measure: Measure | None = None,
    previous: str | None = None,
) -> Choice:
    """Returns the first candidate that passes its tests or, given `measure`, the fastest right one.

    A `previous` winner stays as long as it is right, so that a resumed run rounds as it did.
    """
    *preferred, last = names = spec.candidates(device)
    if measure and preferred:
        return _fastest(spec, names, measure, previous)
    for name in preferred:
        if name in faulty or spec.needs_measuring(name, device):
            continue
        if not (fault := _test(spec, name, device)):
            return Choice(name)
        _warn_once(
            f"THE {name.upper()} KERNEL FOR {spec.operation.upper()} FAILED ITS SELF-TEST: it "
            f"{fault}. A slower one takes over. Please report this."
        )
    if fault := _test(spec, last, device):
        raise TrainingError(f"the {last} kernel for {spec.operation} {fault}. {spec.remedy}")
    return Choice(last)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """What measuring has found. A model holds one, and gives it to its layers in their context."""

    winners: tuple[tuple[Spec, str], ...] = ()
    faulty: frozenset[str] = frozenset()

    def of(self, spec: Spec) -> str:
        """Returns the kernel to trace for `spec`."""
        device, measured = target_device(), dict(self.winners).get(spec)
        if measured in spec.candidates(device):  # Under another precision, it may decline.
            return str(measured)
        return choose(spec, device, faulty=self.faulty).kernel


class SpecCollector(Kernels):
    """In their place, it lists the specs that a trace asks about."""

    def __init__(self, specs: list[Spec]) -> None:
        self.specs = specs

    def of(self, spec: Spec) -> str:
        if spec not in self.specs:
            self.specs.append(spec)
        return spec.candidates(target_device())[-1]

    __eq__, __hash__ = object.__eq__, object.__hash__  # So that no cached trace passes it by.


def _fastest(spec: Spec, names: list[str], measure: Measure, previous: str | None) -> Choice:
    benchmark = spec.guarded_benchmark(names)
    _log.info(f"measuring {spec}")
    if previous and previous in names:
        pair = spec.guarded_benchmark([*dict.fromkeys([previous, names[-1]])])
        if not measure(pair)[previous].fault:
            _log.info(f"  {previous} stays, as recorded")
            return Choice(previous)
    outcomes = measure(benchmark)
    best, faults = winner(outcomes) or names[-1], {}
    if outcomes[best].is_wrong:
        listed = "".join(f"\n  {name} {outcome}" for name, outcome in outcomes.items())
        raise TrainingError(f"no kernel works for {spec}:{listed}\nPlease report `moe bench`.")
    for name, outcome in outcomes.items():
        level = logging.WARNING if outcome.is_wrong else logging.INFO
        _log.log(level, f"  {name} {'wins' if name == best else 'loses'}: it {outcome}")
        if outcome.is_wrong or (outcome.fault and benchmark.on_mesh):
            faults[name] = outcome.fault
    return Choice(best, faults)


def _test(spec: Spec, name: str, device: Device) -> str:
    """Returns the first fault that the small cases show. A device that is absent shows none."""
    for case in spec.test_cases(name):
        if device.is_attached and (fault := _fault(case, name)):
            return fault
    return ""


@functools.cache
def _fault(case: Spec, name: str) -> str:
    """It runs in a thread of its own, where the caller's trace and mesh do not apply."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(
            lambda: run_benchmark(case.guarded_benchmark([name]))[name].fault
        ).result()


_warn_once = functools.cache(_log.warning)
