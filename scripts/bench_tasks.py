"""Runs a task of each request type in lm-evaluation-harness, on our model and on its own.

The documents are made from the lines of a text file. Both compute in float32.
"""

import argparse
import importlib
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import moe_transformer as moe
from moe_transformer.data import read_text
from moe_transformer.evaluation.harness import HarnessModel

sys.path.append(str(Path(__file__).parents[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--documents", type=int, default=48)
    parser.add_argument("--num-fewshot", type=int)
    parser.add_argument("--chat-template", action="store_true")
    args = parser.parse_args()
    text = " ".join("".join(read_text(args.text)).split())
    sentences = [s for s in re.split(r"(?<=\.) ", text) if 8 < len(s.split()) < 40]
    with tempfile.TemporaryDirectory() as scratch:
        tasks = importlib.import_module("tests.evaluation.tasks")
        folder = tasks.write_tasks(Path(scratch, "tasks"), sentences[: args.documents])
        moe.import_hf(args.model, Path(scratch, "run"))
        peer = HFLM(args.model, dtype="float32", device="cpu", batch_size=16)
        models = {"ours": HarnessModel(Path(scratch, "run")), "theirs": peer}
        manager = TaskManager(include_path=folder, include_defaults=False)
        asked = {"num_fewshot": args.num_fewshot, "apply_chat_template": args.chat_template}
        for task in tasks.NAMES:
            seconds, results = {}, {}
            for name, model in models.items():
                start = time.perf_counter()
                results[name] = simple_evaluate(model, tasks=[task], task_manager=manager, **asked)
                seconds[name] = time.perf_counter() - start
            print("{}: {:.1f} s with compiling, against {:.1f} s".format(task, *seconds.values()))
            for name, own in results.items():
                print(
                    f"  {name:7}",
                    {k: v for k, v in own["results"][task].items() if "stderr" not in k},
                )
            answers = ([row["resps"] for row in own["samples"][task]] for own in results.values())
            print(f"  {_agreement(*answers)}", flush=True)


def _agreement(ours: Any, theirs: Any) -> str:
    a, b = np.array(ours), np.array(theirs)
    if a.dtype.kind == "U":
        return f"{(a == b).sum()} of {a.size} texts are the same"
    worst = np.max(abs(a - b) / np.maximum(abs(b), 1e-9))
    return f"log-likelihoods differ by up to {worst:.1e} of their size"


if __name__ == "__main__":
    main()
