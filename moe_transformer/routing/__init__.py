"""Routers choose experts and gates. Balance losses keep the choices spread out."""

from moe_transformer.routing.balance import token_mean
from moe_transformer.routing.expert_choice import ExpertChoice
from moe_transformer.routing.gshard import GShard
from moe_transformer.routing.hash import Hash
from moe_transformer.routing.noisy_top_k import NoisyTopK
from moe_transformer.routing.quantile import Quantile
from moe_transformer.routing.relu import ReLU
from moe_transformer.routing.router import LinearRouter, Router, Routing
from moe_transformer.routing.sigmoid import Sigmoid
from moe_transformer.routing.sinkhorn import Sinkhorn
from moe_transformer.routing.switch import Switch
from moe_transformer.routing.top_k import TopK
from moe_transformer.routing.top_p import TopP
from moe_transformer.routing.zero_experts import ZeroExperts

__all__ = [
    "ExpertChoice",
    "GShard",
    "Hash",
    "LinearRouter",
    "NoisyTopK",
    "Quantile",
    "ReLU",
    "Router",
    "Routing",
    "Sigmoid",
    "Sinkhorn",
    "Switch",
    "TopK",
    "TopP",
    "ZeroExperts",
    "token_mean",
]
