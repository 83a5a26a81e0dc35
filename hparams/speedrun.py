"""Our best recipe for two cores, and the sweeps that measure it. See docs/results.md."""

from typing import Any

from moe_transformer import Experiment, register

_TWIN = {"moe.dense_twin": True}


@register.hparams
def speedrun() -> Experiment:
    """Our best recipe for 2 cores: n-grams, short convolutions, 32 experts and Muon."""
    return Experiment(
        {
            "model": {"layers": "ngram,(sepconv,global,moe)*2", "hidden_size": 96},
            "attention": {"num_heads": 3, "qk_norm": True},
            "moe": {"num_experts": 32, "k": 2, "hidden_sizes": 96},
            "ngram": {"rows": 8192, "size": 24},
            "data": {"tokenizer": "sentencepiece", "vocab_size": 4096},
            "train": {
                "optimizer": "muon",
                "steps": 1200,
                "batch_size": 16,
                "seq_len": 256,
                "schedule": "wsd",
                "learning_rate": 0.015,
                "warmup_steps": 60,
                "decay_fraction": 0.6,
                "final_fraction": 0.0,
                "log_every": 50,
            },
        }
    )


def _grid(variants: list[Any]) -> dict[str, Any]:
    varied = {"variant": {"values": variants}, "train.seed": {"values": [0, 1, 2]}}
    parameters = {"hparams": {"value": "speedrun"}, **varied}
    return {"method": "grid", "equal": "flops", "parameters": parameters}


@register.sweep
def speedrun_against_dense() -> dict[str, Any]:
    """`speedrun`, its dense twin and a larger twin, at equal FLOPs and three seeds."""
    return _grid([{"moe.dense_twin": False}, _TWIN, _TWIN | {"scale": 4 / 3}])


@register.sweep
def ablations() -> dict[str, Any]:
    """One change at a time to `speedrun` at half its width, at equal FLOPs and three seeds."""
    variants: list[dict[str, Any]] = [
        {},
        _TWIN,
        *({"moe.router": name} for name in ("hash", "quantile")),
        {"moe.losses": {"balance": 0, "global_balance": 0.01}, "train.accumulate": 2},
        {"moe.granularity": 2},
        {"moe.num_experts": 128},
        {"moe.latent_size": 24},
        {"model.layers": "(sepconv,global,moe)*2"},
        {"model.layers": "ngram,(global,moe)*2"},
        {"model.layers": "ngram,sepconv,kda,moe,sepconv,global,moe", "kda.num_heads": 2},
        {"model.layers": "ngram,(sepconv,mla,moe)*2", "mla.index_top_k": 64},
        *({"model.residual": name} for name in ("hyper", "attention")),
        {"train.optimizer": "muonh"},
        {"train.optimizer": "adamw", "train.learning_rate": 0.01},
        {"train.schedule": "cosine"},
    ]
    small = {
        "model.hidden_size": 48,
        "attention.num_heads": 2,
        "moe.hidden_sizes": 48,
        "ngram.size": 12,
        "train.batch_size": 8,
        "train.steps": 600,
        "train.warmup_steps": 30,
        "train.learning_rate": 0.02,
    }
    return _grid([small | variant for variant in variants])
