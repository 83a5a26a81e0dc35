"""What both passes share: a grid over (core, hidden slice, tile), and the pipeline of rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from moe_transformer.kernels.moe.layout import Layout
from moe_transformer.kernels.moe.tpu.plan import Plan, Slicing
from moe_transformer.kernels.moe.tpu.rows import Ref, Rows, pack, unpack


@dataclasses.dataclass(frozen=True)
class Tile:
    """One step of the grid, as a pass sees it.

    A pass adds to the running sums of the tile's tokens, which live in HBM. It runs three groups
    of matmuls, each over one kind of DMA: the last tile's sums go out; after `load_sums` this
    tile's come in; and after `await_sums` it adds to them. It must `prefetch` each gathered array.
    """

    rows: list[Ref]
    """[R, D] for each gathered array."""
    opens_expert: Array
    _sums: Rows
    _gathers: list[Rows]
    _tokens: Ref
    _next_tokens: Ref

    def load_sums(self) -> None:
        """Waits for the last tile's stores first, as the two tiles may share tokens."""
        self._sums.wait()
        self._sums.start(self._tokens)

    def await_sums(self) -> Ref:
        self._sums.wait()
        return self._sums.buffer

    def prefetch(self, index: int) -> None:
        self._gathers[index].start(self._next_tokens)


class Blocked(NamedTuple):
    """A pytree of arrays, or of their shapes, and the block that a step gets of each."""

    arrays: Any
    specs: Any


class Blocks:
    """Block specs for the arrays that the grid walks in order."""

    def __init__(self, plan: Plan, slicing: Slicing) -> None:
        def spec(shape: tuple[int | None, ...], index: Callable[..., Any], **more: Any) -> Any:
            def index_map(core: Array, s: Array, m: Array, experts_M: Ref, live: Ref) -> Any:
                return index(experts_M[m], m, core * slicing.per_core + s)

            return pl.BlockSpec(shape, index_map, **more)

        held = {"pipeline_mode": pl.Buffered(slicing.buffers)}
        self._w_in = spec((None, plan.width, slicing.size), lambda e, m, f: (e, 0, f), **held)
        self._w_out = spec((None, slicing.size, plan.width), lambda e, m, f: (e, f, 0), **held)
        self.hidden = spec((plan.rows, slicing.size), lambda e, m, f: (m, f))
        self.per_row = spec((None, 1, plan.rows), lambda e, m, f: (m, 0, 0))
        self.per_slice_and_row = spec((None, None, 1, plan.rows), lambda e, m, f: (f, m, 0, 0))

    def weights(self, count: int) -> list[pl.BlockSpec]:
        return [self._w_in] * (count - 1) + [self._w_out]


def sweep(
    body: Callable[..., None],
    plan: Plan,
    slicing: Slicing,
    layout: Layout,
    *,
    gathered: list[Array],
    inputs: Blocked,
    outputs: Blocked,
    zeroed: int = 0,
    scratch: Any = (),
) -> tuple[Array, list[Array]]:
    """Runs `body(tile, inputs, outputs, scratch)` on each live tile, for each hidden slice.

    Returns the tokens' sums [T, D], and the outputs. The first `zeroed` outputs are zero in the
    blocks that no step visits, and the others hold anything there.
    """
    tokens, width = gathered[0].shape
    packed = [pack(plan, a_TxD) for a_TxD in gathered]
    sums = jax.ShapeDtypeStruct((slicing.cores, len(packed[0]), plan.width), jnp.float32)
    zeros = [jnp.zeros(a.shape, a.dtype) for a in (sums, *outputs.arrays[:zeroed])]

    def kernel(experts_M: Ref, live: Ref, *refs: Any) -> None:
        _, (before, now, after), sources, inputs, sums, outputs, *refs = refs  # type: ignore
        landings, rows, sum_buffer, semaphores, scratch = refs
        core, s, m = map(pl.program_id, range(3))
        total = Rows(sums.at[core], sum_buffer, semaphores.at[0])
        gathers = [Rows(sources[i], a, semaphores.at[1 + i]) for i, a in enumerate(landings)]

        @pl.when((s == 0) & (m == 0))
        def fill() -> None:
            # The first step stores the last tile's sums like any other, so it needs some.
            total.start(before, unroll=False)
            for gather in gathers:
                gather.start(now, unroll=False)
            total.wait()

        for gather in gathers:
            gather.wait()
        for gather, rows_RxD in zip(gathers, rows, strict=True):
            rows_RxD[...] = unpack(gather.buffer[...])
        total.start(before, store=True)
        opens_expert = (m == 0) | (experts_M[jnp.maximum(m - 1, 0)] != experts_M[m])
        body(Tile(rows, opens_expert, total, gathers, now, after), inputs, outputs, scratch)

        @pl.when((s == slicing.per_core - 1) & (m == live[0] - 1))
        def drain() -> None:
            total.start(now, store=True, unroll=False)
            for copies in (total, *gathers):
                copies.wait()

    def tokens_at(offset: int) -> pl.BlockSpec:
        """Indices come a tile at a time, as all of them would overflow scalar memory."""

        def index_map(core: Array, s: Array, m: Array, experts_M: Ref, live: Ref) -> Any:
            tile = m + offset
            return jnp.where(tile < 0, live[0] - 1, jnp.where(tile < live[0], tile, 0)), 0, 0

        return pl.BlockSpec((None, 1, plan.rows), index_map, memory_space=pltpu.SMEM)

    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    neighbours = [tokens_at(offset) for offset in (-1, 0, 1)]
    call = pl.pallas_call(
        kernel,
        name=body.__name__,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(slicing.cores, slicing.per_core, layout.live),
            in_specs=[[in_hbm] * len(zeros), neighbours, [in_hbm] * len(packed), inputs.specs],
            out_specs=[in_hbm, outputs.specs],
            scratch_shapes=[
                [pltpu.VMEM((plan.rows, a.shape[1]), a.dtype) for a in packed],
                [pltpu.VMEM((plan.rows, plan.width), a.dtype) for a in gathered],
                pltpu.VMEM((plan.rows, plan.width), jnp.float32),
                pltpu.SemaphoreType.DMA((1 + len(packed),)),
                scratch,
            ],
        ),
        out_shape=[sums, outputs.arrays],
        input_output_aliases={2 + i: i for i in range(len(zeros))},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"),
            vmem_limit_bytes=plan.vmem_bytes,
            disable_bounds_checks=True,  # The layout names only rows that exist.
        ),
        interpret=plan.interpret,
    )
    tokens_Mx1xR = [layout.tokens_MxR[:, None]] * len(neighbours)
    sums_CxTxD, results = call(
        layout.experts_M, layout.live[None], zeros, tokens_Mx1xR, packed, inputs.arrays
    )
    return sums_CxTxD[:, :tokens, :width].sum(0).astype(gathered[0].dtype), results
