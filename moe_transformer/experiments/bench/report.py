"""What `moe bench` found, as text to paste into a bug report."""

import dataclasses
import itertools
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class KernelResult:
    case: str
    kernel: str
    fault: str
    """Why it cannot be used. Empty if it is right."""
    is_wrong: bool
    """Whether it ran, and gave a wrong result."""
    seconds: float
    temporary_bytes: int
    dense_seconds: float | None
    """For experts: a dense FFN of the same FLOPs."""

    def __str__(self) -> str:
        if self.fault:
            return f"{self.kernel:16}{'WRONG' if self.is_wrong else 'unusable'}: it {self.fault}"
        text = f"{self.kernel:16}right {1e3 * self.seconds:9.2f} ms"
        text += f"{self.temporary_bytes / 2**20:8,.0f} MiB"
        if self.dense_seconds:
            text += f"  {self.dense_seconds / self.seconds:.0%} of a dense FFN's throughput"
        return text


@dataclasses.dataclass(frozen=True)
class BenchReport:
    machine: dict[str, Any]
    kernels: list[KernelResult]
    training: dict[str, Any]
    """`seconds` and `loss` of a step, `tokens_per_second` and, if the peak is known, `mfu`."""
    decoding: dict[int, float]
    """Tokens a second, by batch size."""
    failure: str = ""
    """What kept training or decoding from being timed."""

    @property
    def ok(self) -> bool:
        """No result is wrong, and each case has a kernel that works."""
        served = {result.case for result in self.kernels if not result.fault}
        is_right = all(result.case in served and not result.is_wrong for result in self.kernels)
        return is_right and not self.failure and math.isfinite(self.training["loss"])

    def __str__(self) -> str:
        lines = [f"{name:20}{value}" for name, value in self.machine.items()]
        for case, results in itertools.groupby(self.kernels, lambda result: result.case):
            lines += ["", case, *(f"  {result}" for result in results)]
        if step := self.training:
            lines += ["", f"{'training':20}{step['tokens_per_second']:,.0f} tokens/s"]
            lines[-1] += f", {1e3 * step['seconds']:,.1f} ms a step, loss {step['loss']:.3f}"
            lines[-1] += f", MFU {step['mfu']:.1%}" if "mfu" in step else ""
        lines += (f"{f'decoding, batch {n}':20}{r:,.0f} tokens/s" for n, r in self.decoding.items())
        verdict = "All results are right." if self.ok else f"A CHECK FAILED. {self.failure}"
        return "\n".join([*lines, "", verdict.strip()])
