"""Beam search with the length penalty of Wu et al. (2016). K is the beam's size, and N = B · K."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Advance = Callable[[Any, Array, Array], tuple[Array, Any]]
"""From a state, each row's next token and which rows go on, to the next logits and state."""


class Beams(NamedTuple):
    """Best first."""

    scores_BxK: Array
    tokens_BxKxS: Array
    """-1 after a hypothesis's end."""


def beam_search(
    advance: Advance,
    logits_BxV: Array,
    state: Any,
    budgets_B: Array,
    *,
    size: int,
    length_penalty: float,
    end_id: int | tuple[int, ...],
    max_length: int,
    exact: int = 1,
) -> Beams:
    """The hypotheses that ended within a row's budget or, if none did, the live ones.

    One that ends with its n-th token scores log p / ((5 + n) / 6) ** length_penalty, and a live
    one log p. A row stops once nothing can displace its first `exact`, and then stays as it is.
    """
    (rows, vocab_size), end_ids = logits_BxV.shape, np.atleast_1d(end_id)

    def penalty(length: Array) -> Array:
        return ((5 + length) / 6) ** length_penalty

    def step(carry: Any) -> Any:
        i, open_B, live, ended, logits_NxV, state = carry
        log_p_BxKxV = jax.nn.log_softmax(logits_NxV).reshape(rows, size, vocab_size)
        totals_BxC = (live.scores_BxK[..., None] + log_p_BxKxV).reshape(rows, -1)
        # A beam can end by each end token, so at least K of these go on.
        count = min(1 + len(end_ids), vocab_size) * size
        totals_BxC, choices_BxC = jax.lax.top_k(totals_BxC, count)
        parents_BxC, tokens_BxC = jnp.divmod(choices_BxC, vocab_size)
        tokens_BxCxS = _take(live.tokens_BxKxS, parents_BxC).at[:, :, i].set(tokens_BxC)
        ends_BxC = (tokens_BxC[..., None] == end_ids).any(-1)

        now = Beams(jnp.where(ends_BxC, totals_BxC / penalty(i + 1), -jnp.inf), tokens_BxCxS)
        new_ended, _ = _best(jax.tree.map(lambda *a: jnp.concatenate(a, 1), ended, now), size)
        others = Beams(jnp.where(ends_BxC, -jnp.inf, totals_BxC), tokens_BxCxS)
        new_live, kept_BxK = _best(others, size)
        live, ended = _where(open_B, (new_live, new_ended), (live, ended))

        hope_B = live.scores_BxK[:, 0] / penalty(budgets_B)
        open_B &= (i + 1 < budgets_B) & (hope_B > ended.scores_BxK[:, exact - 1])
        parents_N = (_take(parents_BxC, kept_BxK) + size * jnp.arange(rows)[:, None]).ravel()
        state = jax.tree.map(lambda a: a[parents_N], state)
        tokens_N = _take(tokens_BxC, kept_BxK).ravel()
        return i + 1, open_B, live, ended, *advance(state, tokens_N, jnp.repeat(open_B, size))

    none = Beams(jnp.full((rows, size), -jnp.inf), jnp.full((rows, size, max_length), -1))
    first = none._replace(scores_BxK=none.scores_BxK.at[:, 0].set(0))
    copies = jax.tree.map(lambda a: jnp.repeat(a, size, 0), (logits_BxV, state))
    start: Any = jnp.int32(0), budgets_B > 0, first, none, *copies
    _, _, live, ended, *_ = jax.lax.while_loop(lambda carry: carry[1].any(), step, start)
    return _where(ended.scores_BxK[:, 0] > -jnp.inf, ended, live)


def _best(beams: Beams, size: int) -> tuple[Beams, Array]:
    scores_BxK, places_BxK = jax.lax.top_k(beams.scores_BxK, size)
    return Beams(scores_BxK, _take(beams.tokens_BxKxS, places_BxK)), places_BxK


def _take(array_BxC: Array, places_BxK: Array) -> Array:
    return jax.vmap(lambda row, places: row[places])(array_BxC, places_BxK)


def _where(condition_B: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda *pair: jax.vmap(jnp.where)(condition_B, *pair), new, old)
