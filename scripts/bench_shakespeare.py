"""Times whole runs on Tiny Shakespeare, start-up included, against nanoGPT's recipe for a CPU.

nanoGPT is no package, so the peer is transformers' GPT-2 with its shapes, batches and schedule.
Both losses are over the whole validation split, in nats a character.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, WARMUP, BATCH, LENGTH = 2000, 100, 12, 64


def peer(text: str) -> float:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    alphabet = {character: i for i, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([alphabet[character] for character in text])
    train, held = ids.tensor_split([int(0.9 * len(ids))])
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    shape = {"n_positions": LENGTH, "n_embd": 128, "n_layer": 4, "n_head": 4, "use_cache": False}
    config = GPT2Config(vocab_size=len(alphabet), activation_function="gelu", **shape, **plain)
    model = GPT2LMHeadModel(config)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        logits = model(rows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    windows = train.unfold(0, LENGTH + 1, 1)
    for step in range(STEPS):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * ((step + 1) / WARMUP if step < WARMUP else 0.1 + 0.9 * cosine)
        loss(windows[torch.randint(len(windows), (BATCH,))]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        rows = held.unfold(0, LENGTH + 1, LENGTH)
        return sum(len(some) * float(loss(some)) for some in rows.split(64)) / len(rows)


def main() -> None:
    from moe_transformer.runs import read_metrics

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--hparams", default="attention_lm_moe_shakespeare_quick")
    asked = parser.parse_args()
    started = time.perf_counter()
    loss = peer(asked.text.read_text("utf-8"))
    theirs = time.perf_counter() - started
    print(f"the peer: loss {loss:.3f} in {theirs:.1f} s")
    with tempfile.TemporaryDirectory() as scratch:
        caches = {"MOE_CACHE_DIR": f"{scratch}/cache"}
        for seed, state in enumerate(("empty caches", "warm caches", "warm caches")):
            run_dir, started = Path(scratch, str(seed)), time.perf_counter()
            flags = f"--hparams={asked.hparams}", f"--data={asked.text}", f"--run-dir={run_dir}"
            command = [sys.executable, "-m", "moe_transformer", "train", "--problem=text_file"]
            command += [*flags, f"--seed={seed}"]
            subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
            ours, loss = time.perf_counter() - started, [*read_metrics(run_dir)][-1]["eval/loss"]
            print(f"ours, {state}: loss {loss:.3f} in {ours:.1f} s, {ours / theirs:.2f} of that")


if __name__ == "__main__":
    main()
