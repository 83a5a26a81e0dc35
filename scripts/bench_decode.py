"""Times `generate` against transformers' Mixtral and llama.cpp: greedy, with random weights.

All hold their matrices in the same dtype. llama.cpp is timed if llama-cpp-python is installed.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import jax
import llama_peer
import numpy as np
from benchmarking import Mixtral, Run, models, peer_device, time_interleaved, working

import moe_transformer as moe
from moe_transformer.core.sharding import make_mesh
from moe_transformer.experiments.bench.measuring import Numbers
from moe_transformer.models import build_model, model_size
from moe_transformer.models.building import try_kernels
from moe_transformer.models.model import resolve

PROMPT_TOKENS, NEW_TOKENS = 32, 96


def our_run(shape: Mixtral) -> moe.runs.Run:
    config = resolve(
        shape.ours().override({"rules.dtype": {r"/w_(?!logits)|embedding": shape.dtype}})
    )
    try_kernels(model := build_model(config, shape.vocab), shape.dtype)
    fields: Any = {"directory": Path(), "step": 0, "mesh": make_mesh("data=1")}
    return moe.runs.Run(config=config, tokenizer=Numbers(), model=model, **fields)


def ours(run: moe.runs.Run, ids_BxL: np.ndarray) -> None:
    prompts = [*map(run.tokenizer.decode, ids_BxL)]
    texts = moe.generate(run, prompts, temperature=0, max_new_tokens=NEW_TOKENS)
    if any(len(text.split()) != NEW_TOKENS for text in texts):
        sys.exit("error: ours stopped early.")


def theirs(model: Any, ids_BxL: np.ndarray) -> dict[str, Run]:
    import torch

    ids = torch.tensor(ids_BxL, device=model.device)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    torch.compiler.reset()
    plain_forward = types.MethodType(type(model).forward, model)
    compiled_forward = torch.compile(plain_forward)

    def run(mode: str, compiled: bool) -> None:
        model.set_experts_implementation(mode)
        model.forward = compiled_forward if compiled else plain_forward
        cache = {"cache_implementation": "static"} if compiled else {}
        with torch.inference_mode():
            mask = torch.ones_like(ids)
            model.generate(ids, attention_mask=mask, do_sample=False, **options, **cache).tolist()

    # On a CPU, copying an expert for each token repays only a single row.
    modes = ["eager", "grouped_mm"] + ["batched_mm"] * (len(ids) == 1 or ids.is_cuda)
    runs: dict[str, Run] = {mode: functools.partial(run, mode, False) for mode in modes}
    # The eager experts loop over the chosen ones in Python, so each choice would compile anew.
    runs |= {f"{mode}, compiled": functools.partial(run, mode, True) for mode in modes[1:]}
    return working(runs)


def report(shape: Mixtral, device: str | None, gguf: Path | None, repeats: int) -> None:
    run, peer = our_run(shape), None
    size = model_size(run.model, 1)["params_total"]
    if device:
        import torch

        peer = shape.theirs(device, size).to(getattr(torch, shape.dtype)).eval()
    if gguf and llama_peer.write_model(shape, shape.dtype, gguf) != size:
        sys.exit("error: llama.cpp's model has another size than ours.")
    for batch in (1, 16):
        ids = np.random.default_rng(0).integers(1, shape.vocab, (batch, PROMPT_TOKENS))
        peers = {"transformers": theirs(peer, ids)} if peer else {}
        if gguf:
            llama = functools.partial(llama_peer.milliseconds, gguf, ids, NEW_TOKENS)
            peers["llama.cpp"] = {
                "flash attention on": functools.partial(llama, True),
                "flash attention off": functools.partial(llama, False),
            }
        runs = {mode: run for modes in peers.values() for mode, run in modes.items()}
        times = time_interleaved({"ours": functools.partial(ours, run, ids), **runs}, repeats)
        rates = {who: 1e3 * batch * NEW_TOKENS / ms for who, ms in times.items()}
        print(f"  batch {batch}: {rates['ours']:,.0f} tokens/s")
        for name, modes in peers.items():
            best, mode = max((rates[mode], mode) for mode in modes)
            print(
                f"    {rates['ours'] / best:.2f}x as fast as {name}: {best:,.0f} ({mode})",
                flush=True,
            )


def refilling(shape: Mixtral, repeats: int) -> None:
    """256 prompts whose outputs have from 8 to 256 tokens, in 16 slots."""
    run, rng = our_run(shape._replace(length=max(shape.length, 512))), np.random.default_rng(0)
    texts = map(run.tokenizer.decode, rng.integers(1, shape.vocab, (256, PROMPT_TOKENS - 1)))
    lengths = rng.integers(8, 257, 256).tolist()
    prompts = [moe.Request(t, max_new_tokens=n) for t, n in zip(texts, lengths, strict=True)]
    moe.generate(run, prompts[:20], temperature=0)  # It compiles.
    seconds = {True: 0.0, False: 0.0}
    for refill in [True, False] * repeats:
        start = time.perf_counter()
        found = moe.generate(run, prompts, temperature=0, refill=refill)
        seconds[refill] += (time.perf_counter() - start) / repeats
        if [len(text.split()) for text in found] != lengths:
            sys.exit("error: ours stopped early.")
    rate, ratio = sum(lengths) / seconds[True], seconds[False] / seconds[True]
    print(f"  refilling: {rate:,.0f} tokens/s, {ratio:.2f}x as fast as fixed batches", flush=True)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models(), action="append")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--refill", action="store_true", help="against fixed batches of our own")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = None if args.no_peers or args.no_transformers or args.refill else peer_device()
    with_llama = not args.no_peers and jax.default_backend() == "cpu" and llama_peer.is_installed()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.model or models():
            print(f"{name}: {(shape := models(args.dtype)[name])}", flush=True)
            if args.refill:
                refilling(shape, args.repeats)
                continue
            report(shape, device, Path(folder, "model.gguf") if with_llama else None, args.repeats)


if __name__ == "__main__":
    main()
