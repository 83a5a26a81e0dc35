"""The one kernel: a grouped matmul on wgmma, fed by TMA, with an epilogue in registers.

A block is one warpgroup, and computes TILE x TILE products. It takes under half of an SM's shared
memory and registers, so two run at once, and one's epilogue overlaps the other's matmul.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_transformer.kernels.moe.gpu.dispatch import TILE, Plan
from moe_transformer.kernels.moe.gpu.rewrite import call_rewritten

STAGES = 3  # Of 32 KiB each.
SWIZZLE_BYTES = 128  # The widest swizzle. It sets a stage's depth and the epilogue's width.
BAND = 16  # Blocks walk the output in bands this wide, to share their operands in the L2 cache.

Ref = Any
Epilogue = Callable[..., Sequence[Array]]


def grouped_matmul(
    plan: Plan,
    dtype: jnp.dtype,
    interpret: bool,
    spec: str,
    terms: Sequence[Sequence[Array]],
    outputs: Sequence[Array | ShapeDtypeStruct],
    epilogue: Epilogue = lambda products: products,
    extras: Sequence[Array] = (),
) -> Sequence[Array]:
    """An einsum in which row p meets only its own expert e. Tiles not in use are left unwritten.

    Args:
        plan: the tiles.
        dtype: what the operands are cast to. The tensor cores read float32 as TF32.
        interpret: run in the interpreter, with race detection.
        spec: such as "fp,efd->pd". Every axis but e is a multiple of TILE.
        terms: pairs (left, right), whose products are summed. (left, left, right) has two products.
        outputs: the results' shapes and dtypes. One with a row for each block takes a vector.
        epilogue: (products, *extras) -> outputs, on some columns of one block, in float32.
        extras: arrays shaped like a product, or like one of its rows.
    """
    left, right, out = spec.replace("->", ",").split(",")
    (inner,) = set(left) & set(right)
    rows, columns = out[-2], out[-1]
    sizes = dict(zip(left + right, terms[0][0].shape + terms[0][-1].shape, strict=True))
    axes = [left] * (len(terms[0]) - 1) + [right]
    terms = [[array.astype(dtype) for array in term] for term in terms]
    if dtype == jnp.float32:  # wgmma transposes only 16-bit operands.
        old, axes = axes, [a.replace(inner, "") + inner for a in axes]
        terms = [
            [jnp.einsum(f"{a}->{b}", x) for a, b, x in zip(old, axes, t, strict=True)]
            for t in terms
        ]

    num_experts = len(plan.bounds_E1) - 1
    depth = SWIZZLE_BYTES // dtype.itemsize
    block = {rows: TILE // (len(axes) - 1), columns: TILE, inner: depth}
    # An epilogue on a whole block would outgrow the stages' memory. With more arrays, it spills.
    strip = depth // 2 if len(extras) + len(outputs) > 3 else depth
    grid = (sizes[rows] // block[rows], sizes[columns] // TILE)

    def kernel(
        table: Ref, terms: Sequence[Sequence[Ref]], extras: Sequence[Ref], *outs: Ref
    ) -> None:
        number, per_expert = lax.axis_index("block"), jnp.int32(grid[0] * grid[1])
        i, j = plgpu.planar_snake(lax.rem(number, per_expert), grid, int(columns == "p"), BAND)
        index = {rows: i, columns: j}
        if inner == "p":
            expert = lax.div(number, per_expert)
            start, stop = (table[e] * (TILE // depth) for e in (expert, expert + 1))
        else:
            expert, start, stop = table[index["p"]], 0, sizes[inner] // depth

        def own(ref: Ref) -> Ref:
            return ref.at[expert] if ref.ndim == 3 else ref

        def block_spec(names: str) -> plgpu.BlockSpec:
            return plgpu.BlockSpec(
                tuple(block[name] for name in names[-2:]),
                lambda step: tuple(index.get(name, start + step) for name in names[-2:]),
                delay_release=1,
            )

        def step(accumulators: Sequence[Ref], _: Any, *blocks: Ref) -> None:
            b = blocks[-1] if axes[-1][-1] == columns else blocks[-1].transpose((1, 0))
            for accumulator, a in zip(accumulators, blocks[:-1], strict=True):
                plgpu.wgmma(accumulator, a if axes[0][-1] == inner else a.transpose((1, 0)), b)
            plgpu.wgmma_wait(len(accumulators))  # The step before this one gives up its stage.

        def multiply(*accumulators: Ref) -> list[Array]:
            for term in terms:
                plgpu.emit_pipeline(
                    partial(step, accumulators),
                    grid=(stop - start,),
                    in_specs=[block_spec(names) for names in axes],
                    max_concurrent_steps=STAGES,
                )(*map(own, term))
                plgpu.wgmma_wait(0)  # What comes next reuses the stages' memory.
            return [accumulator[...] for accumulator in accumulators]

        @pl.when(expert < num_experts)
        def _() -> None:
            accumulator = plgpu.ACC((block[rows], TILE), jnp.float32)
            products = pl.run_scoped(multiply, *[accumulator] * (len(axes) - 1))

            def window(offset: int, ref: Ref) -> Ref:
                ref, across = own(ref), pl.ds(j * TILE + offset, strip)
                if ref.ndim == 1:
                    return ref.at[across]
                whole = ref.shape[0] == sizes[rows]
                return ref.at[pl.ds(i * block[rows], block[rows]) if whole else i, across]

            for offset in range(0, TILE, strip):
                _finish(
                    partial(
                        call_rewritten, epilogue, [p[:, offset : offset + strip] for p in products]
                    ),
                    [window(offset, ref) for ref in extras],
                    [window(offset, ref) for ref in outs],
                )

    simulator = plgpu.InterpretGPUParams(detect_races=True) if interpret else None  # type: ignore
    return plgpu.kernel(
        kernel,
        out_type=[ShapeDtypeStruct(o.shape, o.dtype) for o in outputs],
        grid=(grid[0] * grid[1] * (num_experts if inner == "p" else 1),),
        grid_names=("block",),
        kernel_name=f"experts_{left}_{right}_{out}",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=simulator,
    )(plan.bounds_E1 if inner == "p" else plan.experts_M, terms, extras)


def _finish(function: Epilogue, sources: Sequence[Ref], targets: Sequence[Ref]) -> None:
    """targets = function(*sources), by TMA through shared memory."""

    def run(loaded: Sequence[Ref], staged: Sequence[Ref], barrier: Ref) -> None:
        for source, buffer in zip(sources, loaded, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, barrier)
        if sources:
            plgpu.barrier_wait(barrier)
        results = function(*(buffer[...].astype(jnp.float32) for buffer in loaded))
        for buffer, result in zip(staged, results, strict=True):
            buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, target in zip(staged, targets, strict=True):
            plgpu.copy_smem_to_gmem(buffer, target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    buffers = ([plgpu.SMEM(ref.shape, ref.dtype) for ref in refs] for refs in (sources, targets))
    pl.run_scoped(run, *buffers, plgpu.Barrier(num_arrivals=len(sources)) if sources else None)
