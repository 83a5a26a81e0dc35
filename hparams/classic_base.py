"""What the sets named after Tensor2Tensor's have in common. See docs/tensor2tensor.md."""

from moe_transformer import Experiment

PRE_NORM = {"model.preprocess": "n", "model.postprocess": "da"}
POST_NORM = {"model.preprocess": "none", "model.postprocess": "dan"}
EXPERT_ATTENTION = "expert_attention[num_heads=1,key_size=128,value_size=256]"


def classic() -> Experiment:
    """Layer norm, ReLU, no rotary positions, noisy top-2 routing, and Adam under noam."""
    return Experiment(
        {
            "model": {"hidden_size": 512, "tie_embeddings": False},
            "norm.kind": "layer",
            "attention": {"num_heads": 8, "rotary": False},
            "local.band": "block",
            "ffn": {"hidden_size": 2048, "activation": "relu", "gated": False},
            "moe": {"hidden_sizes": 2048, "activation": "relu", "gated": False},
            "moe.router": "noisy_top_k",
            "data": {"tokenizer": "sentencepiece", "vocab_size": 32768},
            "train": {
                "steps": 250_000,
                "schedule": "noam",
                "learning_rate": 0.1,
                "warmup_steps": 2000,
                "beta2": 0.98,
                "epsilon": 1e-9,
                "weight_decay": 0.0,
                "clip_norm": 0.0,
                "log_every": 100,
                "checkpoint_every": 1000,
            },
        }
    )


def batch(tokens: int, length: int | None = None) -> dict[str, int]:
    """As many rows of `length` as `tokens` can fill. With no length, one row holds them all."""
    length = length or tokens
    return {"train.batch_size": tokens // length, "train.seq_len": length}


def balance(weight: float) -> dict[str, float]:
    """The losses of `noisy_top_k`, at one weight."""
    return {"importance": weight, "load": weight}


def attention_experts(count: int = 16, k: int = 2) -> dict[str, object]:
    """The section that `EXPERT_ATTENTION` reads."""
    section = {"num_experts": count, "k": k, "router": "noisy_top_k", "losses": balance(0.02)}
    return {"expert_attention": section}
