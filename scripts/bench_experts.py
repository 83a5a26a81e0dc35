"""Checks `expert_ffn`, then times it against a dense FFN and transformers' Mixtral experts.

Every time is forward + backward, with gradients for the input, the gates and all weights. On an
accelerator the defaults are bfloat16 and real models' sizes, and `lax.ragged_dot` is a second peer.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import time
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from benchmarking import Run, peer_device, time_interleaved, working
from jax import Array

from moe_transformer.core.errors import UserError
from moe_transformer.core.sharding import target_device
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.choice import choose
from moe_transformer.kernels.moe.reference import ExpertWeights, Shapes
from moe_transformer.kernels.moe.selection import ExpertsSpec


class Shape(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    k: int


SHAPES = [
    Shape(2048, 512, 1024, 8, 2),
    Shape(4096, 256, 512, 8, 2),
    Shape(4096, 256, 256, 32, 2),
    Shape(4096, 512, 256, 64, 8),
    Shape(4096, 256, 128, 128, 4),
    Shape(4096, 64, 64, 32, 2),
    Shape(2048, 1024, 256, 16, 2),
]
ACCELERATOR_SHAPES = [
    Shape(16384, 2048, 1024, 64, 8),  # OLMoE
    Shape(8192, 4096, 14336, 8, 2),  # Mixtral
]
ROUTINGS = {"even": 0.0, "skewed": 1.0}  # Expert e is drawn in proportion to (e + 1) ** -skew.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
CHECKED_TOKENS = 128


class Case(NamedTuple):
    ids_TxK: Array
    dy_TxD: Array
    x_TxD: Array
    gates_TxK: Array
    w_in_ExDxF: Array
    w_gate_ExDxF: Array
    w_out_ExFxD: Array


def make_case(shape: Shape, skew: float, dtype: str) -> Case:
    t, d, f, e, k = shape
    rng = np.random.default_rng(0)

    def normal(*size: int, fan_in: int = 1) -> Array:
        return jnp.asarray(rng.standard_normal(size, np.float32) / fan_in**0.5, dtype)

    scores_TxE = rng.gumbel(size=(t, e)) - skew * np.log(np.arange(1, e + 1))
    return Case(
        jnp.asarray(np.argsort(-scores_TxE)[:, :k], jnp.int32),
        normal(t, d),
        normal(t, d),
        jax.nn.softmax(normal(t, k)),
        normal(e, d, f, fan_in=d),
        normal(e, d, f, fan_in=d),
        normal(e, f, d, fan_in=f),
    )


@partial(jax.jit, static_argnums=0)
def run_experts(backend: str, case: Case) -> tuple[Array, ...]:
    def forward(x: Array, gates: Array, w_in: Array, w_gate: Array, w_out: Array) -> Array:
        return expert_ffn(x, case.ids_TxK, gates, w_in, w_out, w_gate=w_gate, backend=backend)

    y_TxD, vjp = jax.vjp(forward, *case[2:])
    return y_TxD, *vjp(case.dy_TxD)


@jax.jit
def run_dense(dy_TxD: Array, *inputs: Array) -> tuple[Array, ...]:
    def forward(x_TxD: Array, w_in_DxF: Array, w_gate_DxF: Array, w_out_FxD: Array) -> Array:
        return (jax.nn.silu(x_TxD @ w_gate_DxF) * (x_TxD @ w_in_DxF)) @ w_out_FxD

    y_TxD, vjp = jax.vjp(forward, *inputs)
    return y_TxD, *vjp(dy_TxD)


def ragged_dot_peer(case: Case, ours: Run, tolerance: float) -> dict[str, Run]:
    """Not for a CPU, where it runs every expert on every row and can take all the memory."""
    try:
        got = jax.device_get(run_experts("ragged_dot", case)[:3])
    except jax.errors.JaxRuntimeError as error:  # It can do the same on a GPU.
        print(f"Not timing ragged_dot: {str(error).splitlines()[0]}", file=sys.stderr)
        return {}
    require_close("ragged_dot", got, ours(), tolerance)
    return {"ragged_dot": partial(run_experts, "ragged_dot", case)}


def dense_twin(case: Case) -> Run:
    """The FFN of k experts side by side, which has the same FLOPs."""
    k = case.ids_TxK.shape[1]
    w_in, w_gate = (jnp.hstack(list(w[:k])) for w in (case.w_in_ExDxF, case.w_gate_ExDxF))
    w_out = jnp.vstack(list(case.w_out_ExFxD[:k]))
    return partial(run_dense, case.dy_TxD, case.x_TxD, w_in, w_gate, w_out)


def mixtral_modes(case: Case, device: str) -> dict[str, Run]:
    """transformers' experts on the same numbers, in each mode. `grouped_mm` is torch's own."""
    import torch
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    def tensor(array: Array) -> Any:
        return torch.tensor(np.asarray(array, np.float32)).to(device, getattr(torch, dtype))

    dtype = case.x_TxD.dtype.name
    e, d, f = case.w_in_ExDxF.shape
    config = MixtralConfig(hidden_size=d, intermediate_size=f, num_local_experts=e)
    module = MixtralExperts(config)
    w_both_ExDx2F = jnp.concatenate([case.w_gate_ExDxF, case.w_in_ExDxF], axis=2)
    module.gate_up_proj = torch.nn.Parameter(tensor(w_both_ExDx2F.mT).contiguous())
    module.down_proj = torch.nn.Parameter(tensor(case.w_out_ExFxD.mT).contiguous())
    x, gates = tensor(case.x_TxD).requires_grad_(), tensor(case.gates_TxK).requires_grad_()
    ids, dy = torch.tensor(np.asarray(case.ids_TxK)).to(device, torch.int64), tensor(case.dy_TxD)

    def run(mode: str, forward: Any) -> tuple[Any, ...]:
        module.config._experts_implementation = mode
        y = forward(x, ids, gates)
        grads = torch.autograd.grad(y, [x, gates, *module.parameters()], dy)
        if device == "cuda":
            torch.cuda.synchronize()
        return y.detach(), *grads

    modes = ["eager", "grouped_mm"]
    if case.ids_TxK.size * 3 * d * f * 4 < 2**30:  # It copies an expert for every assignment.
        modes.append("batched_mm")
    runs: dict[str, Run] = {mode: partial(run, mode, module) for mode in modes}
    torch.compiler.reset()
    runs |= {f"{m}, compiled": partial(run, m, torch.compile(module)) for m in modes}
    return working(runs)


def require_close(name: str, got: Any, want: Any, tolerance: float) -> None:
    labels = ("y", "dx", "dgates", "dw_in", "dw_gate", "dw_out")
    for label, a, b in zip(labels, got, want, strict=False):
        a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
        error = np.abs(a - b).max() / np.abs(b).max()
        if not error <= tolerance:
            sys.exit(f"error: {name}: {label} is off by {error:.2g} of its largest value.")


def check_against_reference(backend: str, case: Case, tolerance: float) -> None:
    """Checks the timed shape. The reference runs every expert, so it gets a sample of tokens."""
    sample = slice(None, None, max(1, len(case.x_TxD) // CHECKED_TOKENS))
    # The other tokens get no cotangent, so they add nothing to the weights' gradients.
    dy_TxD = jnp.zeros_like(case.dy_TxD).at[sample].set(case.dy_TxD[sample])
    got = jax.device_get(run_experts(backend, case._replace(dy_TxD=dy_TxD)))  # Frees the device.
    want = run_experts("reference", Case._make([*(a[sample] for a in case[:4]), *case[4:]]))
    require_close(backend, [*(a[sample] for a in got[:3]), *got[3:]], want, tolerance)


def measure(
    case: Case, backend: str, device: str | None, ragged: bool, repeats: int
) -> dict[str, float]:
    # Accelerators multiply float32 at a lower precision by default.
    tolerance = TOLERANCES[case.x_TxD.dtype.name if jax.default_backend() == "cpu" else "bfloat16"]
    check_against_reference(backend, case, tolerance)
    ours = partial(run_experts, backend, case)
    peers = mixtral_modes(case, device) if device else {}
    first_call = {}
    for mode, run in peers.items():
        start = time.perf_counter()
        results = run()
        first_call[mode] = time.perf_counter() - start
        require_close(mode, [a.float().cpu() for a in results[:3]], ours(), tolerance)
    # With many experts a hopeless mode would take most of the benchmark's time.
    patience = 0.2 + 2 * min(first_call.values()) if device == "cpu" else math.inf
    peers = {mode: run for mode, run in peers.items() if first_call[mode] <= patience}
    if ragged:
        peers |= ragged_dot_peer(case, ours, tolerance)
    return time_interleaved({"ours": ours, "dense": dense_twin(case), **peers}, repeats)


def parse_shape(text: str) -> Shape:
    sizes = [int(part) if part.isdigit() else 0 for part in text.split(",")]
    if len(sizes) != 5 or min(sizes) < 1 or sizes[4] > sizes[3]:
        raise argparse.ArgumentTypeError(f"{text} is not five positive sizes T,D,F,E,K with K <= E")
    return Shape(*sizes)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32" if on_cpu else "bfloat16")
    parser.add_argument("--shape", type=parse_shape, action="append", metavar="T,D,F,E,K")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the dense FFN")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = None if args.no_peers else peer_device()
    ragged = not (args.no_peers or on_cpu)
    shapes = args.shape or (SHAPES if on_cpu else ACCELERATOR_SHAPES)
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {args.dtype}, {args.backend}")
    header = f"{'T,D,F,E,K':<22}{'routing':<8}{'ours ms':>9}{'dense ms':>10}{'ours/dense':>12}"
    header += f"{'ragged ms':>11}{'ragged/ours':>13}" if ragged else ""
    print(header + (f"{'peer ms':>9}{'peer/ours':>11}  best mode" if device else ""))
    costs = []
    speedups: dict[str, list[float]] = {"ragged_dot": [], "transformers": []}
    for shape, routing in itertools.product(shapes, ROUTINGS):
        case = make_case(shape, ROUTINGS[routing], args.dtype)
        try:
            times = measure(case, args.backend, device, ragged, args.repeats)
        except UserError as error:
            parser.error(str(error))
        ours, dense = times.pop("ours"), times.pop("dense")
        costs.append(ours / dense)
        row = f"{','.join(map(str, shape)):<22}{routing:<8}{ours:9.1f}{dense:10.1f}"
        row += f"{costs[-1]:12.2f}"
        if peer := times.pop("ragged_dot", None):
            speedups["ragged_dot"].append(peer / ours)
            row += f"{peer:11.1f}{peer / ours:13.2f}"
        elif ragged:
            row += f"{'-':>11}{'-':>13}"
        if times:
            peer, mode = min((ms, mode) for mode, ms in times.items())
            speedups["transformers"].append(peer / ours)
            row += f"{peer:9.1f}{peer / ours:11.2f}  {mode}"
        w = ExpertWeights(case.w_in_ExDxF, case.w_gate_ExDxF, (), case.w_out_ExFxD)
        spec = ExpertsSpec("silu", Shapes.of(case.x_TxD, w), case.ids_TxK.shape[1], args.backend)
        row += f"  (ours: {choose(spec, target_device()).kernel})"  # It may be portable.
        print(row, flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(costs):.2f}x the time of the dense FFN")
    for name, ratios in speedups.items():
        if ratios:
            print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x as fast as {name}")


if __name__ == "__main__":
    main()
