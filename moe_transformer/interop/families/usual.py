"""The keys and tensor names that many families share."""

from typing import Any

from moe_transformer.interop.family import Tensor

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
GATED = {"w_gate": "gate_proj", "w_in": "up_proj", "w_out": "down_proj"}
ROUTED = {"num_experts_per_tok": 8, "router_aux_loss_coef": 0.001}
NO_IDS = {"bos_token_id": None, "eos_token_id": None}
ONE_SIZE = {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"}


def each(name: str, arrays: str, names: dict[str, str], **form: Any) -> list[Tensor]:
    return [Tensor(name % theirs, arrays % ours, **form) for ours, theirs in names.items()]


def fused_experts(gate_and_up: str, down: str, *, renamed: bool = False) -> list[Tensor]:
    names = {gate_and_up: "moe: w_gate w_in", down: "moe: w_out"}
    return [Tensor(name, arrays, renamed=renamed) for name, arrays in names.items()]


def numbered_experts() -> list[Tensor]:
    """As Mixtral stores them, with their router."""
    matrices = {"w_gate": "w1", "w_in": "w3", "w_out": "w2"}
    return [
        Tensor("block_sparse_moe.gate.weight", "moe: router/w_logits", renamed=True),
        *each("block_sparse_moe.experts.{expert}.%s.weight", "moe: %s", matrices),
    ]


USUAL_TENSORS = (
    *(Tensor(f"self_attn.{part}_proj.weight", f"attention: w_{part}") for part in "qkvo"),
    *(Tensor(f"self_attn.{part}_proj.bias", f"attention: b_{part}") for part in "qkvo"),
    *(Tensor(f"self_attn.{part}_norm.weight", f"attention: {part}_norm/scale") for part in "qk"),
    *each("mlp.%s.weight", "ffn: %s", GATED),
    Tensor("mlp.gate.weight", "moe: router/w_logits"),
    Tensor("mlp.gate.e_score_correction_bias", "moe: router/bias"),
    *each("mlp.experts.{expert}.%s.weight", "moe: %s", GATED),
    *fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)
