"""The experts' matrices, as every back end receives them."""

from typing import NamedTuple

from jax import Array


class Weights(NamedTuple):
    in_ExDxF: Array
    gate_ExDxF: Array | None
    hidden_ExFxF: tuple[Array, ...]
    out_ExFxD: Array

    @property
    def num_experts(self) -> int:
        return self.in_ExDxF.shape[0]
