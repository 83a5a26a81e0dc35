"""Sweeps, in wandb's format. Each starts from a set that `--hparams` can replace."""

from typing import Any

from moe_transformer import register

_ROUTERS = ("top_k", "switch", "sigmoid", "hash")
_TWIN = {"moe.dense_twin": True}


def _grid(parameters: dict[str, list[Any]], hparams: str = "attention_lm_moe_wikitext") -> Any:
    return {
        "method": "grid",
        "metric": {"name": "eval/loss", "goal": "minimize"},
        "parameters": {"hparams": {"value": hparams}}
        | {key: {"values": values} for key, values in parameters.items()},
    }


@register.sweep
def router_comparison() -> dict[str, Any]:
    """The dense twin and four routers, at three seeds each."""
    variants = [_TWIN, *({"moe.router": name} for name in _ROUTERS)]
    return _grid({"train.seed": [0, 1, 2], "variant": variants})


@register.sweep
def router_baselines() -> dict[str, Any]:
    """The dense twin, the set's own router and `hash`, at three seeds each."""
    variants = [_TWIN, {"moe.dense_twin": False}, {"moe.router": "hash"}]
    return _grid({"train.seed": [0, 1, 2], "variant": variants}, "attention_lm_moe_wikitext_muon")


@register.sweep
def expert_scaling() -> dict[str, Any]:
    """The dense twin, and from 4 to 128 experts."""
    return _grid({"variant": [_TWIN, *({"moe.num_experts": n} for n in (4, 16, 32, 128))]})


@register.sweep
def attention_mix() -> dict[str, Any]:
    """Global attention against mixes of local, compressed and LSH, at length 2,048."""
    pairs = [("global", "global"), ("local", "local")]
    pairs += [("local", kind) for kind in ("global", "compressed", "lsh")]
    layers = [f"({first},ffn,{second},moe)*2" for first, second in pairs]
    return _grid({"model.layers": layers}, "attention_lm_moe_hybrid")


@register.sweep
def learning_rate() -> dict[str, Any]:
    """Four rates, for a set and for its dense twin."""
    return _grid({"moe.dense_twin": [True, False], "train.learning_rate": [5e-3, 1e-2, 2e-2, 4e-2]})


@register.sweep
def rate_transfer() -> dict[str, Any]:
    """Five rates at widths 32 and 256, under muP, for `muon` and `muonh`."""

    def of_width(width: int) -> dict[str, Any]:
        return {
            "model.hidden_size": width,
            "moe.hidden_sizes": width,
            "attention.num_heads": width // 32,
        }

    shared: Any = {"model.layers": ["global,moe"], "moe.num_experts": [4], "train.steps": [150]}
    shared |= {"model.parametrization": ["mup"], "model.base_width": [32], "train.batch_size": [16]}
    shared |= {"train.warmup_steps": [15], "train.eval_every": [0], "train.eval_batches": [32]}
    varied: Any = {"train.optimizer": ["muon", "muonh"], "variant": [of_width(32), of_width(256)]}
    return _grid(shared | varied | {"train.learning_rate": [0.01, 0.02, 0.04, 0.08, 0.16]})


@register.sweep
def architectures() -> dict[str, Any]:
    """The laptop set, and three published designs of as many active parameters, at three seeds."""
    names = [
        f"{name}_laptop" for name in ("attention_lm_moe", "deepseek_v3", "qwen3_next", "gpt_oss")
    ]
    return _grid({"train.seed": [0, 1, 2], "hparams": names})


@register.sweep
def scaling_ladder() -> dict[str, Any]:
    """For `moe scaling`: 3 widths by 3 lengths, with 1, 8 or 32 experts, and a larger run."""

    def rung(width: int, steps: int, experts: int) -> dict[str, Any]:
        size = {"model.hidden_size": width, "moe.hidden_sizes": width, "train.steps": steps}
        return size | ({"moe.num_experts": experts} if experts else _TWIN)

    rungs = [
        rung(width, steps, experts)
        for width in (24, 48, 96)
        for experts, lengths in ((0, (300, 600, 1200)), (8, (600,)), (32, (300, 600, 1200)))
        for steps in lengths
    ]
    shared: Any = {"train.batch_size": [16], "train.eval_every": [0], "train.learning_rate": [6e-3]}
    return _grid({"variant": [*rungs, rung(128, 2400, 32)], **shared})


def _of_speedrun(variants: list[Any]) -> dict[str, Any]:
    return {**_grid({"variant": variants, "train.seed": [0, 1, 2]}, "speedrun"), "equal": "flops"}


@register.sweep
def speedrun_against_dense() -> dict[str, Any]:
    """`speedrun`, its dense twin and a larger twin, at equal FLOPs and three seeds."""
    return _of_speedrun([{"moe.dense_twin": False}, _TWIN, _TWIN | {"scale": 4 / 3}])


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
    return _of_speedrun([small | variant for variant in variants])
