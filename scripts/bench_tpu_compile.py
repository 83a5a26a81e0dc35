"""Compiles `expert_ffn` and its peers for TPUs, with no TPU, and prints the compiler's estimates.

Nothing runs. Every program is forward + backward of gated bfloat16 experts.
It needs pip install ".[tpu]" tokamax, and tokamax needs Python 3.12.
"""

import argparse
import importlib.util
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from moe_transformer.distributed.topology import Topology
from moe_transformer.kernels import expert_ffn
from moe_transformer.kernels.moe import tpu
from moe_transformer.kernels.moe.layout import lay_out

# The topology, and the multiply-adds that a core's MXUs do in a cycle.
CHIPS = {"v5e": ("v5e:2x2", 4 * 128**2), "v6e": ("v6e:2x2", 4 * 256**2)}
# Tokens, width, hidden, local experts, k. DeepSeek's are the tokens that chose a local expert.
SIZES = {
    "olmoe": (16384, 2048, 1024, 64, 8),
    "mixtral": (16384, 4096, 14336, 8, 2),
    "deepseek_v3": (8192, 7168, 2048, 16, 8),
}
DUMP_FLAGS = {
    "schedule": "--xla_jf_dump_to={} --xla_jf_dump_llo_text=true "
    "--xla_jf_dump_llo_pass_label_regex=pre-delay",
    "outside": "--xla_jf_dump_static_llo_profile_to={}",
}
ROOM = "--xla_tpu_scoped_vmem_limit_kib=98304"  # By default tokamax's tiles do not fit on v6e.


class Case(NamedTuple):
    program: str
    chip: str
    size: str


class Choices(NamedTuple):
    """The peers get theirs sorted for free, as the compiler takes many minutes over a sort."""

    ids_TxK: Any
    order_N: Any
    places_TxK: Any
    sizes_E: Any


def ours(ids: Choices, x: Array, gates: Array, w_in: Array, w_gate: Array, w_out: Array) -> Array:
    return expert_ffn(x, ids.ids_TxK, gates, w_in, w_out, w_gate=w_gate, backend="tpu")


@jax.custom_vjp
def gather(x: Array, rows: Array, copies: Array) -> Array:
    """`x[rows]`, in which row i of x stands at `copies[i]`. So its transpose is a gather too."""
    return x[rows]


gather.defvjp(lambda x, rows, copies: (x[rows], copies), lambda c, dy: (dy[c].sum(1), None, None))


def permuted(grouped_matmul: Callable[..., Array], ids: Choices, x: Array, *rest: Array) -> Array:
    """The usual way: copy the tokens into sorted order, multiply, and permute back."""
    (_, order_N, places_TxK, sizes_E), (gates, w_in, w_gate, w_out) = ids, rest
    x_NxD = gather(x, order_N // gates.shape[1], places_TxK)
    h_NxF = jax.nn.silu(grouped_matmul(x_NxD, w_gate, sizes_E))
    y_NxD = grouped_matmul(h_NxF * grouped_matmul(x_NxD, w_in, sizes_E), w_out, sizes_E)
    y_TxKxD = gather(y_NxD, places_TxK.ravel(), order_N[:, None]).reshape(*gates.shape, -1)
    return jnp.einsum("tkd,tk->td", y_TxKxD, gates.astype(x.dtype))


def megablox(a: Array, w: Array, sizes: Array) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    return gmm(a, w, sizes, a.dtype, (512, 1024, 1024))


def tokamax(a: Array, w: Array, sizes: Array) -> Array:
    import tokamax

    return tokamax.ragged_dot(a, w, sizes, implementation="mosaic")


PROGRAMS: dict[str, Callable[..., Array]] = {
    "ours": ours,
    "megablox": partial(permuted, megablox),
    "tokamax": partial(permuted, tokamax),
}


def compile_program(program: str, chip: str, size: str) -> dict[str, Any]:
    t, d, f, e, k = SIZES[size]
    mesh = Mesh(np.array(Topology.parse(CHIPS[chip][0]).compile_only_devices()[:1]), ("data",))
    if program == "tokamax":
        from absl import flags  # type: ignore
        from tokamax import config  # noqa: F401 (it defines the flag)

        flags.FLAGS(["", "--tokamax_cross_compile"])

    def array(*shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    def both_passes(ids: Choices, dy: Array, *inputs: Array) -> Any:
        y, vjp = jax.vjp(partial(PROGRAMS[program], ids), *inputs)
        return y, vjp(dy)

    inputs = array(t, d), array(t, k, dtype="float32"), *[array(e, d, f)] * 2, array(e, f, d)
    ids = Choices(*(array(*shape, dtype="int32") for shape in ((t, k), (t * k,), (t, k), (e,))))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(both_passes).lower(ids, array(t, d), *inputs)
    compiled: Any = lowered.compile()
    kernels = re.findall(r"%(\S+) = .*\"tpu_custom_call\"", compiled.as_text())
    return {"bytes": compiled.memory_analysis().temp_size_in_bytes, "kernels": kernels}


def hollow_out_kernels() -> None:
    """Leaves what moves x, y and the weights. The compiler's profiler cannot follow a grid whose
    length depends on the data, and on v5e it aborts at any copy into scalar memory."""
    call, in_hbm = pl.pallas_call, pl.BlockSpec(memory_space=pl.ANY)

    def no_kernel(kernel: Any, out_shape: Any, **options: Any) -> Callable[..., Any]:
        return lambda *inputs: call(
            lambda *_: None,
            out_shape,
            in_specs=[in_hbm] * len(jax.tree.leaves(inputs)),
            out_specs=jax.tree.map(lambda _: in_hbm, out_shape),
            input_output_aliases=options.get("input_output_aliases", {}),
        )(*jax.tree.leaves(inputs))

    def no_layout(ids: Array, gates: Array, *sizes: int) -> Any:
        shapes = jax.eval_shape(lambda: lay_out(ids, gates, *sizes))
        layout, zeros = jax.lax.optimization_barrier(jax.tree.map(jnp.zeros_like, shapes))
        return layout, zeros + gates.sum()

    pl.pallas_call, tpu.lay_out = no_kernel, no_layout  # type: ignore


def in_subprocess(mode: str, case: Case, dumps: str) -> dict[str, Any]:
    """The dump flags are read once, when libtpu loads."""
    command = [sys.executable, __file__, "--child", mode, *case]
    environment = os.environ | {"LIBTPU_INIT_ARGS": f"{DUMP_FLAGS[mode].format(dumps)} {ROOM}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1][:200])
    return json.loads(done.stdout)


def schedule_ratio(path: Path) -> float:
    """A grid step's instruction bundles, over the bundles that its matmuls need at the least."""
    _, units, capacities, _, *bundles = path.read_text().splitlines()
    column = [unit.strip() for unit in units.split(",")].index("MATMUL")
    busy = sum(int(bundle.split()[column]) for bundle in bundles)
    return len(bundles) * int(capacities.split()[column]) / busy


def outside_cycles(dumps: str, kernels: list[str]) -> int:
    """The estimated cycles of all that XLA does around the kernels."""
    total = 0
    for path in Path(dumps).glob("*static_llo_profile.textproto"):
        fields = dict(re.findall(r"(\w+): \"?([^\"\n]+)", path.read_text()))
        if fields["hlo_op_name"] not in kernels:
            total += int(fields.get("estimated_cycles", 0)) * int(fields["num_equivalent_hlos"])
    return total


def estimate(case: Case) -> tuple[int, str]:
    """The bytes of temporaries, and the rest of a row."""
    t, d, f, _, k = SIZES[case.size]
    floor = 9 * t * k * d * f / CHIPS[case.chip][1]
    with tempfile.TemporaryDirectory() as dumps:
        result = in_subprocess("schedule", case, dumps)
        ratios = [  # Identical kernels share one dump.
            schedule_ratio(path)
            for kernel in result["kernels"]
            for path in Path(dumps).glob(f"*-{kernel}-*delay_hlo-static-per-bundle-utilization.txt")
        ]
        try:
            kernels = in_subprocess("outside", case, dumps)["kernels"]
            outside = outside_cycles(dumps, kernels) / floor
        except RuntimeError:  # On v5e the profiler also aborts at the peers' own index arithmetic.
            outside = math.nan
    if case.program == "ours":
        forward, backward = ratios
        inside = f"{forward:.2f} forward, {backward:.2f} backward"
        whole = f"{(forward + 2 * backward) / 3 + outside:.2f}"
    else:  # Their steps branch, so a schedule's length is only an upper bound on a step's.
        inside = f"{min(ratios):.2f} to {max(ratios):.2f}"
        whole = f">={1 + outside:.2f}"
    return result["bytes"], f"{inside:<30}{outside:8.2f}{whole:>8}"


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # Or else JAX would look for a real TPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", choices=CHIPS, action="append")
    parser.add_argument("--size", choices=SIZES, action="append")
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        if args.child[0] == "outside":
            hollow_out_kernels()
        print(json.dumps(compile_program(*args.child[1:])))
        return
    if missing := [name for name in ("libtpu", "tokamax") if not importlib.util.find_spec(name)]:
        parser.error(f'{" and ".join(missing)} not found: pip install ".[tpu]" tokamax')

    print(f"JAX {jax.__version__}. Compiler estimates; cycles are multiples of the MXU floor.")
    print(f"{'':<28}{'temp MiB':>9}  {'schedule of a step':<30}{'outside':>8}{'whole':>8}")
    for chip, size in itertools.product(args.chip or CHIPS, args.size or SIZES):
        temporaries = {}
        for program in PROGRAMS:
            try:
                temporaries[program], row = estimate(Case(program, chip, size))
                row = f"{temporaries[program] / 2**20:9.0f}  {row}"
            except RuntimeError as error:
                row = f"did not compile: {error}"
            print(f"{chip:<5}{size:<13}{program:<10}{row}", flush=True)
        if (own := temporaries.pop("ours", 0)) and temporaries:
            print(f"{'':<18}temporaries: {own / min(temporaries.values()):.0%} of the best peer's")


if __name__ == "__main__":
    main()
