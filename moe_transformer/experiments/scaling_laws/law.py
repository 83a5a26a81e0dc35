"""loss = floor + A / (N^alpha X^gamma) + B / D^beta.

N is the active parameters, X the experts and D the tokens. Each method has its own A and B.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from moe_transformer.core.errors import UserError

_MOST_EXPONENT = 3.0


class Points(NamedTuple):
    """Each has a number for each run."""

    params: np.ndarray
    tokens: np.ndarray
    experts: np.ndarray
    flops: np.ndarray
    methods: np.ndarray
    """From 0, the baseline."""
    losses: np.ndarray

    def some(self, which: np.ndarray) -> "Points":
        return Points(*(own[which] for own in self))

    def vary_experts(self) -> bool:
        """Within a method, as otherwise its own A says all that its experts do."""
        return any(np.ptp(self.experts[self.methods == m]) for m in set(self.methods))


class Law(NamedTuple):
    floor: float
    alpha: float
    beta: float
    gamma: float
    a: np.ndarray
    b: np.ndarray
    """By method."""

    def loss(self, p: Points) -> np.ndarray:
        size = self.a[p.methods] / (p.params**self.alpha * p.experts**self.gamma)
        return self.floor + size + self.b[p.methods] / p.tokens**self.beta

    def best_split(self, product: float, method: int, experts: float) -> tuple[float, float, float]:
        """The parameters and tokens with this product that give the least loss, and that loss."""
        a, b = self.a[method] / experts**self.gamma, self.b[method]
        params = (self.alpha * a / (self.beta * b) * product**self.beta) ** (
            1 / (self.alpha + self.beta)
        )
        tokens = product / params
        return params, tokens, self.floor + a / params**self.alpha + b / tokens**self.beta

    def product_for(self, loss: float, method: int, experts: float) -> float:
        """The least product that reaches this loss. Its excess over the floor is a power of it."""
        excess = self.best_split(1, method, experts)[2] - self.floor
        return (excess / (loss - self.floor)) ** (1 / self.alpha + 1 / self.beta)


def require_determined(p: Points, names: Sequence[str]) -> None:
    unknowns = 3 + p.vary_experts() + 2 * len(names)
    for what, values in (("sizes", p.params), ("numbers of tokens", p.tokens)):
        # Sizes within 10% are one size, as a dense twin's and its model's are.
        if (count := 1 + (np.diff(np.sort(np.log(values))) > 0.1).sum()) < 3:
            raise UserError(
                f"a scaling law needs runs of 3 {what} or more, and these have {count}."
            )
    if (count := len(np.unique(np.stack([*p[:3], p.methods]), axis=1).T)) <= unknowns:
        raise UserError(f"this law has {unknowns} unknowns, and there are {count} distinct runs.")
    for method, name in enumerate(names):
        own = p.some(p.methods == method)
        if len(np.unique(np.stack(own[:2]), axis=1).T) < 3:
            raise UserError(f"the method {name} needs 3 runs of different sizes or lengths.")
    columns = np.log([p.params, p.tokens, *[p.experts] * p.vary_experts()])
    if np.linalg.eigvalsh(np.corrcoef(columns))[0] < 0.01:
        raise UserError(
            "in these runs the parameters, tokens and experts grow together, so no fit can tell "
            "their effects apart. Add runs that change one alone."
        )


def fit(p: Points, methods: int, near: Law | None = None) -> Law:
    """Least squares on the logarithm of the loss, from several starts or from one `near`."""
    n, d, has_gamma = (
        np.exp(np.log(p.params).mean()),
        np.exp(np.log(p.tokens).mean()),
        p.vary_experts(),
    )

    def law(x: np.ndarray) -> Law:
        """Scales are taken at the runs' middle, where they depend least on the powers."""
        a, b = np.exp(x[4:]).reshape(2, methods)
        return Law(x[0], x[1], x[2], x[3] * has_gamma, a * n ** x[1], b * d ** x[2])

    least = p.losses.min()
    starts = [
        [share * least, power, power, 0, *[np.log((1 - share) * least / 2)] * (2 * methods)]
        for share in (0.2, 0.6, 0.9)
        for power in (0.2, 0.7)
    ]
    if near:
        scales = np.log([*near.a / n**near.alpha, *near.b / d**near.beta])
        starts = [[min(near.floor, least), *near[1:4], *scales]]
    low = np.array([0, 0.01, 0.01, -_MOST_EXPONENT, *[-30] * (2 * methods)])
    high = np.array([least, *[_MOST_EXPONENT] * 3, *[30] * (2 * methods)])
    found = [
        scipy.optimize.least_squares(
            lambda x: np.log(law(x).loss(p) / p.losses),
            np.clip(x, low, high),
            bounds=(low, high),
            gtol=1e-13,
            max_nfev=200,
        )
        for x in starts
    ]
    return law(min(found, key=lambda own: own.cost).x)
