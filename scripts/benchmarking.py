"""What the benchmarks share: their clock, and one model in our form and in transformers'."""

import functools
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moe_transformer import Experiment
from moe_transformer.kernels.linear import project

Run = Callable[[], Any]


class Mixtral(NamedTuple):
    width: int
    layers: int
    heads: int
    experts: int
    k: int
    hidden: int
    vocab: int
    batch: int
    length: int
    dtype: str

    def ours(self) -> Experiment:
        model = {"layers": f"(global,moe)*{self.layers}", "hidden_size": self.width}
        model |= {"tie_embeddings": False, "scale_embeddings": False, "dtype": self.dtype}
        return Experiment(
            {
                "model": model,
                "attention.num_heads": self.heads,
                "moe": {"num_experts": self.experts, "k": self.k, "hidden_sizes": self.hidden},
                "data": {"tokenizer": "sentencepiece", "vocab_size": self.vocab},
                "train": {"batch_size": self.batch, "seq_len": self.length, "learning_rate": 1e-4},
            }
        )

    def theirs(self, device: str, parameters: int) -> Any:
        """With float32 weights, of which ours has `parameters`."""
        import torch
        from transformers import MixtralConfig, MixtralForCausalLM

        config = MixtralConfig(
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads,
            num_local_experts=self.experts,
            num_experts_per_tok=self.k,
            max_position_embeddings=self.length,
            attn_implementation="sdpa",
        )
        with torch.device(device):
            model = MixtralForCausalLM(config)
        if model.num_parameters() != parameters:
            sys.exit(
                f"error: ours has {parameters} parameters, and theirs {model.num_parameters()}."
            )
        return model


def models(dtype: str | None = None) -> dict[str, Mixtral]:
    """`coarse` and `fine` have the same FLOPs in their experts. `other` is not one to tune on."""
    if jax.default_backend() == "cpu":
        coarse = Mixtral(256, 4, 4, 8, 2, 512, 4096, 16, 256, "float32")
    else:
        coarse = Mixtral(1024, 8, 8, 8, 2, 2048, 32768, 16, 1024, "bfloat16")
    coarse = coarse._replace(dtype=dtype or coarse.dtype)
    fine = coarse._replace(experts=64, k=8, hidden=coarse.hidden // 4)
    sizes: Any = {"width": 3 * coarse.width // 2, "hidden": 5 * coarse.hidden // 8, "batch": 10}
    other = coarse._replace(layers=3, heads=12, experts=24, k=3, vocab=5120, length=320, **sizes)
    return {"coarse": coarse, "fine": fine, "other": other}


def matmul_peaks(dtype: str) -> tuple[dict[str, Run], float]:
    """A large square matmul by each library that is here, and its FLOPs."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    a = jnp.ones((size, size), dtype)
    runs: dict[str, Run] = {
        "XLA": functools.partial(jax.jit(jnp.matmul), a, a),
        "ours": functools.partial(jax.jit(project), a, a),
    }
    if jax.default_backend() == "cpu" and importlib.util.find_spec("torch"):
        import torch

        b = torch.ones(size, size, dtype=getattr(torch, dtype))
        runs["torch"] = functools.partial(torch.matmul, b, b)
    return {f"matmul, {name}": run for name, run in runs.items()}, 2 * size**3


def peer_device() -> str | None:
    """Where torch can run beside JAX. If nowhere, says why."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        print('Not timing transformers: it needs pip install ".[peers]".', file=sys.stderr)
        return None
    import torch

    platform = jax.default_backend()
    if platform == "cpu" or (platform == "gpu" and torch.cuda.is_available()):
        return {"cpu": "cpu", "gpu": "cuda"}[platform]
    print(f"Not timing transformers: torch cannot use this {platform}.", file=sys.stderr)
    return None


def working(modes: dict[str, Run]) -> dict[str, Run]:
    """Those of torch's modes that run here."""
    found = {}
    for name, run in modes.items():
        try:
            run()
            found[name] = run
        except RuntimeError as error:
            print(f"Not timing {name}: {str(error).strip().splitlines()[0]}", file=sys.stderr)
    return found


class OwnTime(float):
    """Milliseconds that a run returns, to count in place of its whole time."""


def time_interleaved(runs: dict[str, Run], repeats: int) -> dict[str, float]:
    """Median milliseconds. Taking turns spreads the machine's drift over all contenders."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _, name in itertools.product(range(1 + repeats), runs):
        if jax.default_backend() == "cpu":
            time.sleep(0.05)  # Threads spin after a call, which would help or hurt the next one.
        start = time.perf_counter()
        result = jax.block_until_ready(runs[name]())
        elapsed = 1e3 * (time.perf_counter() - start)
        times[name].append(result if isinstance(result, OwnTime) else elapsed)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}
