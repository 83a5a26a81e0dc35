"""Routers choose experts and gates. Balance losses keep the choices spread out."""

from moe_transformer.routing import balance, noisy_top_k, top_k  # noqa: F401 (they register)
from moe_transformer.routing.router import LinearRouter, Router, Routing

__all__ = ["LinearRouter", "Router", "Routing"]
