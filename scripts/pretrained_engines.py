"""The engines that bench_pretrained.py compares. Each runs in a process of its own.

usage: pretrained_engines.py start|speed|loss|lora IDS.npy ENGINE MODEL [SETTING=VALUE ...]

It prints a line at its first token, and then its figures as JSON.
"""

import dataclasses
import functools
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

FIRST_TOKEN = "first token"
SHORT_PROMPT, NEW_TOKENS, REPEATS = 16, 32, 3
RANK, LORA_ROWS, LORA_LENGTH = 8, 2, 256


class Engine:
    def modes(self) -> Iterator[None]:
        """Sets itself up in each way that could be its fastest."""
        yield

    def answer(self, prompt: str) -> None:
        """Gives the first token after a text, as a user's first call does."""
        raise NotImplementedError

    def generate(self, ids: np.ndarray, new_tokens: int) -> None:
        raise NotImplementedError

    def nats(self, ids: np.ndarray) -> float:
        """Returns the summed loss of all but the first id."""
        raise NotImplementedError

    def lora_seconds(self, ids: np.ndarray) -> float:
        """Returns the time of a step with adapters on attention and on every expert."""
        raise NotImplementedError


class Ours(Engine):
    def __init__(self, run_dir: str, *settings: str) -> None:
        import moe_transformer as moe
        from moe_transformer.core.caches import keep_compiled_programs
        from moe_transformer.core.config import parse_assignments

        keep_compiled_programs()
        self._moe, self._run_dir, self._settings = moe, run_dir, parse_assignments(settings)

    def answer(self, prompt: str) -> None:
        self._moe.generate(self._run, [prompt], temperature=0, max_new_tokens=1)

    def generate(self, ids: np.ndarray, new_tokens: int) -> None:
        prompt = self._on_ids.tokenizer.decode(ids)
        self._moe.generate(self._on_ids, [prompt], temperature=0, max_new_tokens=new_tokens)

    def nats(self, ids: np.ndarray) -> float:
        first, rest = (self._on_ids.tokenizer.decode(part) for part in (ids[:1], ids[1:]))
        return -next(self._moe.score(self._on_ids, [(first, rest)])).log_prob

    def lora_seconds(self, ids: np.ndarray) -> float:
        """The whole of `moe train` runs, so the peak includes evaluating and saving."""
        from moe_transformer import Experiment
        from moe_transformer.data import Tokenizer
        from moe_transformer.runs import read_metrics
        from moe_transformer.runs.record import read_record

        train = {"batch_size": LORA_ROWS, "seq_len": LORA_LENGTH, "steps": 2 + REPEATS}
        train |= {"accumulate": 1, "log_every": 1, "eval_batches": 1}
        settings = {f"train.{key}": value for key, value in train.items()} | {"lora.rank": RANK}
        with tempfile.TemporaryDirectory() as folder:
            text = Tokenizer.load(Path(self._run_dir, "tokenizer")).decode(ids.ravel())
            (data := Path(folder, "text.txt")).write_text(text, "utf-8")
            self._moe.fork(self._run_dir, run_dir := Path(folder, "run"))
            config = Experiment(read_record(run_dir).config).override(settings | self._settings)
            self._moe.train(config, run_dir, problem="text_file", data=data)
            ends = [row["seconds"] for row in read_metrics(run_dir) if "train/loss" in row]
        return statistics.median(b - a for a, b in itertools.pairwise(ends[1:]))

    @functools.cached_property
    def _run(self) -> Any:
        return self._moe.load(self._run_dir, settings=self._settings)

    @functools.cached_property
    def _on_ids(self) -> Any:
        from moe_transformer.experiments.bench.measuring import Numbers

        return dataclasses.replace(self._run, tokenizer=Numbers())


class Transformers(Engine):
    def __init__(self, name: str, dtype: str) -> None:
        import torch
        import transformers

        self._torch, self._tokenizer = torch, transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def modes(self) -> Iterator[None]:
        for experts in ("grouped_mm", "eager"):
            self._model.set_experts_implementation(experts)
            yield

    def answer(self, prompt: str) -> None:
        self.generate(np.array(self._tokenizer(prompt).input_ids), 1)

    def generate(self, ids: np.ndarray, new_tokens: int) -> None:
        counts = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        self._model.generate(self._tensor(ids[None]), do_sample=False, **counts)

    def nats(self, ids: np.ndarray) -> float:
        with self._torch.no_grad():
            return float(self._loss(self._model, ids[None])) * (len(ids) - 1)

    def lora_seconds(self, ids: np.ndarray) -> float:
        import peft

        config = peft.LoraConfig(
            r=RANK,
            target_modules=[f"{part}_proj" for part in "qkvo"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        model = peft.get_peft_model(self._model, config)
        optimizer = self._torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

        def step() -> None:
            self._loss(model, ids[:LORA_ROWS, :LORA_LENGTH]).backward()
            optimizer.step()
            optimizer.zero_grad()

        return min(seconds(step, repeats=1) for _ in self.modes())

    def _loss(self, model: Any, ids_BxL: np.ndarray) -> Any:
        return model(self._tensor(ids_BxL), labels=self._tensor(ids_BxL)).loss

    def _tensor(self, ids: np.ndarray) -> Any:
        return self._torch.tensor(ids, dtype=self._torch.long)


class LlamaCpp(Engine):
    def __init__(self, path: str) -> None:
        self._path = path
        self._model, self._scorer = self._load(), None

    def modes(self) -> Iterator[None]:
        yield
        self._model.close()
        self._model = self._load(flash_attn=True)
        yield

    def answer(self, prompt: str) -> None:
        self.generate(np.array(self._model.tokenize(prompt.encode())), 1)

    def generate(self, ids: np.ndarray, new_tokens: int) -> None:
        """It leaves out the sampler, which would only add to its time."""
        self._model.reset()
        self._model.eval(ids.tolist())
        for token in np.resize(ids, new_tokens - 1).tolist():
            self._model.eval([token])

    def nats(self, ids: np.ndarray) -> float:
        self._scorer = scorer = self._scorer or self._load(logits_all=True)
        scorer.reset()
        scorer.eval(ids.tolist())
        log_probs = scorer.logits_to_logprobs(scorer.scores[: len(ids) - 1])
        return -float(log_probs[np.arange(len(ids) - 1), ids[1:]].sum(dtype=np.float64))

    def _load(self, **options: Any) -> Any:
        import llama_cpp

        threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
        return llama_cpp.Llama(self._path, n_ctx=1024, verbose=False, **threads, **options)


def seconds(run: Callable[[], Any], repeats: int = REPEATS) -> float:
    """Returns the median of a few calls, after one that may compile."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def start(engine: Engine, windows: np.ndarray) -> dict[str, Any]:
    engine.answer("The first thing to know about a mixture of experts is")
    print(FIRST_TOKEN, flush=True)
    return {}


def speed(engine: Engine, windows: np.ndarray) -> dict[str, Any]:
    def generating(ids: np.ndarray, new_tokens: int, repeats: int = REPEATS) -> float:
        return seconds(lambda: engine.generate(ids, new_tokens), repeats)

    prompt, decoding, prefill = windows[0, :SHORT_PROMPT], [], []
    for _ in engine.modes():
        decoding.append(NEW_TOKENS / (generating(prompt, 1 + NEW_TOKENS) - generating(prompt, 1)))
        prefill.append(windows.shape[1] / generating(windows[0], 1, repeats=1))
    return {"decoding": max(decoding), "prefill": max(prefill)}


def loss(engine: Engine, windows: np.ndarray) -> dict[str, Any]:
    return {"losses": [engine.nats(ids) / (len(ids) - 1) for ids in windows]}


def lora(engine: Engine, windows: np.ndarray) -> dict[str, Any]:
    return {"step": engine.lora_seconds(windows)}


ENGINES: dict[str, Any] = {"ours": Ours, "transformers": Transformers, "llama.cpp": LlamaCpp}
MEASURES = {"start": start, "speed": speed, "loss": loss, "lora": lora}


def main() -> None:
    gc.set_threshold(200_000, 30, 30)  # As the `moe` command does. It shortens every start.
    measure, ids, engine, *arguments = sys.argv[1:]
    figures = MEASURES[measure](ENGINES[engine](*arguments), np.load(ids))
    # Linux's own figure. That of `getrusage` starts at the parent's.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    print(json.dumps(figures | {"peak": peak}))


if __name__ == "__main__":
    main()
