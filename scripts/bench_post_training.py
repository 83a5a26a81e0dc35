"""Times a step of DPO and a whole step of GRPO under LoRA, here and in TRL, in bfloat16.

Each row runs in a process of its own. The folder keeps the imported model.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

RANK, PAIRS, PROMPTS, GROUP, NEW_TOKENS = 8, 4, 2, 8, 16
PROMPT_WORDS, REPLY_WORDS = 24, 24
TARGETS = {"attention": r"global_\d+/w_[qkvo]$", "all": None}


def rows(text: Path, count: int = 64) -> list[dict[str, str]]:
    """Stretches of the text. A real data set's lengths vary more, which costs TRL padding."""
    words = (word for word in text.read_text("utf-8").split() if word.isalpha())
    sizes = {"prompt": PROMPT_WORDS, "chosen": REPLY_WORDS, "rejected": REPLY_WORDS}
    return [
        {key: "".join(f" {w}" for w in itertools.islice(words, n)) for key, n in sizes.items()}
        for _ in range(count)
    ]


def hashed(completion: str) -> float:
    """A reward under which no group is equal, as we would skip such a one."""
    return zlib.crc32(completion.encode()) / 2**32


def ours(args: argparse.Namespace, objective: str, targets: str, scratch: Path) -> float:
    import moe_transformer as moe
    from moe_transformer.data import Tokenizer, encode_completions
    from moe_transformer.runs import read_metrics
    from moe_transformer.runs.record import read_record

    moe.register.reward("hashed")(lambda config, completion, row: hashed(completion))
    data, tokenizer = rows(args.text), Tokenizer.load(args.folder / "bfloat16" / "tokenizer")
    (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, data)))
    pairs = (encode_completions(tokenizer, r["prompt"], [r["chosen"], r["rejected"]]) for r in data)
    length = -(-max(sum(len(ids) - 1 for ids, _ in pair) for pair in pairs) // 8) * 8
    train = {"objective": objective, "steps": 5, "accumulate": 1, "log_every": 1, "eval_batches": 1}
    train |= {"seq_len": length, "batch_size": PAIRS, "learning_rate": 1e-5}
    settings: dict[str, Any] = {"train": train, "lora.rank": RANK}
    settings |= {"model": {"dtype": "bfloat16", "remat": "none"}}
    if TARGETS[targets]:
        settings["lora.targets"] = TARGETS[targets]
    if objective == "grpo":
        train["batch_size"] = PROMPTS * GROUP
        settings["grpo"] = {"reward": "hashed", "group_size": GROUP, "max_new_tokens": NEW_TOKENS}
    problem = {"dpo": "preference", "grpo": "prompts"}[objective]
    moe.fork(
        args.folder / "bfloat16",
        run_dir := scratch / "run",
        problem=problem,
        data=scratch / "rows.jsonl",
        settings=settings,
    )
    moe.train(moe.Experiment(read_record(run_dir).config), run_dir)
    ends = [row["seconds"] for row in read_metrics(run_dir)]
    return statistics.median(b - a for a, b in itertools.pairwise(ends[1:]))


def trl(args: argparse.Namespace, objective: str, targets: str, scratch: Path) -> float:
    """The faster of transformers' two ways to run experts, with no gradient checkpointing."""
    import datasets
    import peft
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16")
    ways, ends = ["grouped_mm", "grouped_mm", "eager"], list[float]()

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            model.set_experts_implementation(ways[len(ends)])

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    experts = ["experts.gate_up_proj", "experts.down_proj"] if targets == "all" else None
    adapters = peft.LoraConfig(
        r=RANK, target_modules=[f"{part}_proj" for part in "qkvo"], target_parameters=experts
    )
    usual: Any = {
        "max_steps": len(ways),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    usual |= {"report_to": [], "save_strategy": "no", "learning_rate": 1e-5}
    shared: Any = {"peft_config": adapters, "callbacks": [Timer()]}
    shared["train_dataset"] = datasets.Dataset.from_list(rows(args.text))
    if objective == "dpo":
        config = trl.DPOConfig(str(scratch), per_device_train_batch_size=PAIRS, **usual)
        trl.DPOTrainer(model, args=config, **shared).train()
    else:
        usual |= {"num_generations": GROUP, "max_completion_length": NEW_TOKENS}
        config = trl.GRPOConfig(str(scratch), per_device_train_batch_size=PROMPTS * GROUP, **usual)
        trl.GRPOTrainer(
            model, lambda completions, **_: [*map(hashed, completions)], config, **shared
        ).train()
    return min(b - a for a, b in itertools.pairwise(ends))


ENGINES = {"ours": ours, "trl": trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, required=True, help="A plain file of prose.")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument(
        "--row", nargs=3, metavar=("ENGINE", "OBJECTIVE", "TARGETS"), help="Only this one."
    )
    args = parser.parse_args()
    if args.row:
        with tempfile.TemporaryDirectory() as scratch:
            seconds = ENGINES[args.row[0]](args, args.row[1], args.row[2], Path(scratch))
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
        print(f"\n{seconds:7.2f} s{peak:10.2f}  {' '.join(args.row)}")
        return
    if not (imported := args.folder / "bfloat16").exists():
        command = [sys.executable, "-m", "moe_transformer", "import-hf", args.model, "--run-dir"]
        subprocess.run([*command, imported], check=True)
    print("     step  peak GiB")
    for objective, targets, engine in itertools.product(("dpo", "grpo"), TARGETS, ENGINES):
        output = subprocess.check_output(
            [sys.executable, *sys.argv, "--row", engine, objective, targets], text=True
        )
        print(output.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
