"""Times a whole training step against transformers' Mixtral, and against our dense twin.

A step is the forward and backward pass with a balance loss, clipping, and AdamW, which in torch is
fused. All take turns in one process, so they have the same threads and the same allocator.
"""

import argparse
import functools
import itertools
import os
from typing import Any

import jax
import numpy as np
from benchmarking import Mixtral, Run, models, peer_device, time_interleaved, working

from moe_transformer import Experiment
from moe_transformer.cli.allocator import keep_freed_memory
from moe_transformer.models.model import resolve
from moe_transformer.sharding import make_mesh
from moe_transformer.topology import PEAK_FLOPS
from moe_transformer.training.step import Trainer


def our_step(config: Experiment, ids_BxL1: np.ndarray) -> tuple[Run, dict[str, int]]:
    trainer = Trainer(resolve(config), config.data.vocab_size, make_mesh("data=1"))
    trainer.choose_kernels()
    ones = np.ones_like(ids_BxL1[:, 1:])
    batch = {"tokens": ids_BxL1[:, :-1], "targets": ids_BxL1[:, 1:], "segments": ones}
    batch |= {"positions": ones.cumsum(1, np.int32) - 1, "weights": ones.astype(np.float32)}
    state, steps = trainer.init(), itertools.count()

    def run() -> Any:
        nonlocal state
        state, stats = trainer.step(state, batch, next(steps))
        if stats.means["skipped_steps"]:
            raise SystemExit("error: a step was not finite, so it skipped its update.")
        return state

    return run, trainer.size()


def their_steps(shape: Mixtral, device: str, size: int, ids_BxL1: np.ndarray) -> dict[str, Run]:
    import torch

    model = shape.theirs(device, size).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0.1, fused=True)
    ids = torch.tensor(ids_BxL1[:, :-1], dtype=torch.int64, device=device)

    def run(mode: str) -> None:
        model.set_experts_implementation(mode)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=shape.dtype == "bfloat16"):
            loss = model(ids, labels=ids, output_router_logits=True, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    # batched_mm copies an expert for each token, which at this many would take all the memory.
    return working({mode: functools.partial(run, mode) for mode in ("eager", "grouped_mm")})


def main() -> None:
    keep_freed_memory()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models(), action="append")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="time only ours and the dense twin")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    device, kind = None if args.no_peers else peer_device(), jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, {kind}")
    for name in args.model or models():
        shape = models()[name]
        size = shape.batch, shape.length + 1
        ids = np.random.default_rng(0).integers(shape.vocab, size=size, dtype=np.int32)
        ours, counts = our_step(shape.ours(), ids)
        twin, _ = our_step(shape.ours().override({"moe.dense_twin": True}), ids)
        peers = their_steps(shape, device, counts["params_total"], ids) if device else {}
        times = time_interleaved({"ours": ours, "dense twin": twin, **peers}, args.repeats)
        print(f"{name}: {shape}")
        tokens = shape.batch * shape.length
        for who, ms in times.items():
            print(f"  {who:12}{ms:9.1f} ms{1e3 * tokens / ms:12,.0f} tokens/s")
        print(f"  {times['ours'] / times['dense twin']:.2f}x the time of the dense twin")
        if peers:
            best = min(times[mode] for mode in peers)
            print(f"  {best / times['ours']:.2f}x as fast as transformers")
        rate = 3e3 * counts["flops_per_token"] * tokens / times["ours"]
        share = f", MFU {rate / PEAK_FLOPS[kind]:.1%}" if kind in PEAK_FLOPS else ""
        print(f"  {rate / 1e9:,.0f} GFLOP/s{share}", flush=True)
        del ours, twin, peers


if __name__ == "__main__":
    main()
