"""A LoRA step on 2 x 64 tokens of SmolLM2-135M upcycled to 4 experts, against peft's.

Both adapt attention and every expert at rank 8, in float32, with no activation checkpointing.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import moe_transformer as moe
from moe_transformer.runs import read_metrics

RANK, STEPS = 8, 8
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def ours(run_dir: Path, remat: str) -> tuple[float, float]:
    """The median step's seconds, and the whole command's peak GiB."""
    # With the template's own tokens, a chat nearly fills a row.
    rows = (
        {"prompt": f"What follows {n}?", "completion": f"{n + 1}" + " and so on" * 7}
        for n in range(10, 99)
    )
    (data := run_dir.parent / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    moe.fork(run_dir, copy := run_dir.with_name(remat))
    train = {"batch_size": 2, "seq_len": 64, "steps": STEPS, "log_every": 1, "eval_batches": 1}
    settings = {f"train.{k}": v for k, v in train.items()} | {
        "lora.rank": RANK,
        "model.remat": remat,
    }
    command = [sys.executable, "-m", "moe_transformer", "train", f"--run-dir={copy}"]
    command += [
        "--problem=chat",
        f"--data={data}",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    peak = subprocess.check_output([sys.executable, "-c", PEAK, *command], text=True).split()[-1]
    seconds = [row["seconds"] for row in read_metrics(copy)]
    return statistics.median(b - a for a, b in itertools.pairwise(seconds[1:])), int(peak) / 2**20


def theirs(folder: Path, experts: str) -> float:
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation=experts
    )
    fused = ["experts.gate_up_proj", "experts.down_proj"]
    targets = [f"{part}_proj" for part in "qkvo"]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=RANK, target_modules=targets, target_parameters=fused)
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    ids, seconds = torch.randint(49152, (2, 64)), []
    for _ in range(4):
        start = time.perf_counter()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        dense, sparse, out = (Path(scratch, name) for name in ("dense", "sparse", "out"))
        moe.import_hf(parser.parse_args().model, dense)
        moe.upcycle(dense, sparse, settings={"moe.num_experts": 4})
        moe.export_hf(sparse, out)
        for remat in ("none", "full"):
            print(
                "ours, remat {}: {:.2f} s a step, {:.2f} GiB".format(remat, *ours(sparse, remat)),
                flush=True,
            )
        for experts in ("eager", "grouped_mm"):
            print(f"peft, {experts}: {theirs(out, experts):.2f} s a step", flush=True)


if __name__ == "__main__":
    main()
