"""The experts' matrices, as every back end receives them."""

from typing import NamedTuple

from jax import Array


class Weights(NamedTuple):
    in_ExDxF: Array
    gate_ExDxF: Array | None
    hidden_ExFxF: tuple[Array, ...]
    out_ExFxD: Array
    biases_ExF: tuple[Array, ...] = ()
    """None, or one for each of the `first` matrices."""

    @property
    def num_experts(self) -> int:
        return self.in_ExDxF.shape[0]

    @property
    def first(self) -> list[Array]:
        """The matrices that multiply x, in the order that `activate` takes their products."""
        return [self.in_ExDxF] if self.gate_ExDxF is None else [self.in_ExDxF, self.gate_ExDxF]
