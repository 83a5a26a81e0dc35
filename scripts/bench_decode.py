"""Times `generate` against that of transformers' Mixtral: greedy, cached, with random weights."""

import argparse
import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from benchmarking import Mixtral, Run, models, peer_device, time_interleaved, working

import moe_transformer as moe
from moe_transformer.data import Tokenizer
from moe_transformer.models import build_model, model_size
from moe_transformer.models.model import choose_kernels, resolve
from moe_transformer.sharding import make_mesh

PROMPT_TOKENS, NEW_TOKENS = 32, 96


class Numbers(Tokenizer):
    """A text is its ids, and none of them ends it."""

    end_id = 0
    start_ids, stop_ids = (), (-1,)

    def encode(self, text: str) -> np.ndarray:
        return np.array(text.split(), np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(map(str, ids))


def our_run(shape: Mixtral) -> moe.runs.Run:
    config = resolve(shape.ours())
    choose_kernels(model := build_model(config, shape.vocab), shape.dtype)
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

    def run(mode: str) -> None:
        model.set_experts_implementation(mode)
        with torch.inference_mode():
            mask = torch.ones_like(ids)
            model.generate(ids, attention_mask=mask, do_sample=False, **options).tolist()

    # On a CPU, copying an expert for each token repays only a single row.
    modes = ["eager", "grouped_mm"] + ["batched_mm"] * (len(ids) == 1 or ids.is_cuda)
    return working({mode: functools.partial(run, mode) for mode in modes})


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=models(), action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = None if args.no_peers else peer_device()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    for name in args.model or models():
        run, peer = our_run(shape := models()[name]), None
        if device:
            import torch

            peer = shape.theirs(device, model_size(run.model, 1)["params_total"])
            peer = peer.to(getattr(torch, shape.dtype)).eval()
        print(f"{name}: {shape}")
        for batch in (1, 16):
            ids = np.random.default_rng(0).integers(1, shape.vocab, (batch, PROMPT_TOKENS))
            peers = theirs(peer, ids) if peer else {}
            times = time_interleaved(
                {"ours": functools.partial(ours, run, ids), **peers}, args.repeats
            )
            rates = {who: 1e3 * batch * NEW_TOKENS / ms for who, ms in times.items()}
            line = ", ".join(f"{who} {rate:,.0f}" for who, rate in rates.items()) + " tokens/s"
            if peers:
                line += f": {rates['ours'] / max(map(rates.__getitem__, peers)):.2f}x as fast"
            print(f"  batch {batch:<3}{line}", flush=True)


if __name__ == "__main__":
    main()
