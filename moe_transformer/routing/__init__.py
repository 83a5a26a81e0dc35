"""Routers choose experts and gates. Balance losses keep the choices spread out."""

from moe_transformer.routing import (  # noqa: F401 (they register)
    balance,
    expert_choice,
    gshard,
    hash,
    noisy_top_k,
    sigmoid,
    sinkhorn,
    switch,
    top_k,
)
from moe_transformer.routing.balance import token_mean
from moe_transformer.routing.router import LinearRouter, Router, Routing

__all__ = ["LinearRouter", "Router", "Routing", "token_mean"]
