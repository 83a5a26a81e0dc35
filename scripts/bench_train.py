"""Times a whole training step against transformers' Mixtral, and against our dense twin.

A step is the forward and backward pass with a balance loss, clipping, and AdamW, which in torch is
fused. All take turns in one process, so they have the same threads and the same allocator.
FLOPs are those that `moe show` counts, times 3.
"""

import argparse
import functools
import itertools
import os
from typing import Any

import jax
import numpy as np
from benchmarking import Mixtral, Run, matmul_peaks, models, peer_device, time_interleaved, working

from moe_transformer import Experiment, UserError, hparams
from moe_transformer.core.sharding import make_mesh
from moe_transformer.distributed.chips import peak_flops
from moe_transformer.models.model import resolve
from moe_transformer.training.trainer import Trainer


def our_step(config: Experiment, ids_BxL1: np.ndarray) -> tuple[Run, dict[str, int]]:
    trainer = Trainer(resolve(config), config.data.vocab_size, make_mesh("data=1"), will_run=True)
    ones = np.ones_like(ids_BxL1[:, 1:])
    batch: Any = {"tokens": ids_BxL1[:, :-1], "targets": ids_BxL1[:, 1:], "segments": ones}
    batch |= {"positions": ones.cumsum(1, np.int32) - 1, "weights": ones.astype(np.float32)}
    state, steps = trainer.init(), itertools.count()

    def run() -> Any:
        nonlocal state
        state, stats = trainer.step(state, batch, next(steps))
        if stats.means["skipped_steps"]:
            raise SystemExit("error: a step was not finite, so it skipped its update.")
        return state

    return run, trainer.size


def their_steps(shape: Mixtral, device: str, size: int, ids_BxL1: np.ndarray) -> dict[str, Run]:
    import torch

    model = shape.theirs(device, size).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0.1, fused=True)
    ids = torch.tensor(ids_BxL1[:, :-1], dtype=torch.int64, device=device)

    def run(mode: str, forward: Any) -> None:
        model.set_experts_implementation(mode)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=shape.dtype == "bfloat16"):
            loss = forward(ids, labels=ids, output_router_logits=True, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    # batched_mm copies an expert for each token, which at this many would take all the memory.
    modes = "eager", "grouped_mm"
    runs: dict[str, Run] = {mode: functools.partial(run, mode, model) for mode in modes}
    torch.compiler.reset()
    runs |= {f"{m}, compiled": functools.partial(run, m, torch.compile(model)) for m in modes}
    return working(runs)


def report(config: Experiment, shape: Mixtral | None, device: str | None, repeats: int) -> None:
    train, dtype = config.train, config.model.dtype
    size, tokens = (train.batch_size, train.seq_len + 1), train.batch_size * train.seq_len
    ids = np.random.default_rng(0).integers(config.data.vocab_size, size=size, dtype=np.int32)
    ours, counts = our_step(config, ids)
    runs = {"ours": ours, "dense twin": our_step(config.override({"moe.dense_twin": True}), ids)[0]}
    if dtype != "float32":
        runs["ours in float32"] = our_step(config.override({"model.dtype": "float32"}), ids)[0]
    peers = their_steps(shape, device, counts["params_total"], ids) if shape and device else {}
    matmuls, matmul_flops = matmul_peaks(dtype)
    times = time_interleaved(runs | peers | matmuls, repeats)

    peak, fastest = max((1e3 * matmul_flops / times[name], name) for name in matmuls)
    kind = jax.devices()[0].device_kind
    print(f"  peak: {peak / 1e9:,.0f} GFLOP/s ({fastest})")
    for who in runs | peers:
        rate = 3e3 * counts["flops_per_token"] * tokens / times[who]
        print(
            f"  {who:22}{times[who]:9.1f} ms{1e3 * tokens / times[who]:10,.0f} tokens/s"
            f"{rate / 1e9:8,.0f} GFLOP/s, {rate / peak:.0%} of that peak"
            + (f", MFU {rate / peak_flops(kind):.1%}" if peak_flops(kind) else "")
        )
    print(f"  {times['ours'] / times['dense twin']:.2f}x the time of the dense twin")
    if wide := times.get("ours in float32"):
        print(f"  {wide / times['ours']:.2f}x as fast as in float32")
    if peers:
        print(
            f"  {min(map(times.__getitem__, peers)) / times['ours']:.2f}x as fast as transformers"
        )


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models(), action="append")
    parser.add_argument("--hparams", help="time this set against its dense twin instead")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the dense twin")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    if args.hparams:
        try:
            config = hparams(args.hparams).override(
                {"model.dtype": args.dtype} if args.dtype else {}
            )
        except UserError as error:
            parser.error(str(error))
        return report(config, None, None, args.repeats)
    device = None if args.no_peers else peer_device()
    for name in args.model or models():
        print(f"{name}: {(shape := models(args.dtype)[name])}", flush=True)
        report(shape.ours(), shape, device, args.repeats)


if __name__ == "__main__":
    main()
