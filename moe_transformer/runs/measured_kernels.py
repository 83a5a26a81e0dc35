"""What a run's record keeps of the kernels that it has measured on accelerators."""

from typing import Any

import jax
import pydantic

from moe_transformer.core.sharding import Device
from moe_transformer.kernels.choice import Choice, Spec


class Winner(pydantic.BaseModel):
    operation: str
    shapes: dict[str, Any]
    device: str
    kernel: str


class Fault(pydantic.BaseModel, frozen=True):
    kernel: str
    device: str
    jax: str
    """The version under which it failed."""
    reason: str


class MeasuredKernels(pydantic.BaseModel):
    winners: list[Winner] = []
    faults: list[Fault] = []

    def winner(self, spec: Spec, device: Device) -> str | None:
        return next((w.kernel for w in self.winners if _is_for(w, spec, device)), None)

    def faulty(self, device: Device) -> frozenset[str]:
        """Returns the kernels that failed at one shape, and are not taken unmeasured at others."""
        here = device.kind, jax.__version__
        return frozenset(fault.kernel for fault in self.faults if (fault.device, fault.jax) == here)

    def add(self, spec: Spec, device: Device, choice: Choice) -> None:
        if len(spec.candidates(device)) == 1:
            return
        new = Winner(
            operation=spec.operation, shapes=spec.fields(), device=device.kind, kernel=choice.kernel
        )
        self.winners = [*(w for w in self.winners if not _is_for(w, spec, device)), new]
        for name in sorted(choice.faults.keys() - self.faulty(device)):
            reason = choice.faults[name]
            self.faults.append(
                Fault(kernel=name, device=device.kind, jax=jax.__version__, reason=reason)
            )


def _is_for(winner: Winner, spec: Spec, device: Device) -> bool:
    wanted = spec.operation, spec.fields(), device.kind
    return (winner.operation, winner.shapes, winner.device) == wanted
