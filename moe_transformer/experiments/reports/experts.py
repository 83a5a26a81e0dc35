"""What one layer's routes say about its experts."""

import numpy as np

from moe_transformer.decoding import Routes


def load(routes: Routes, experts: int) -> np.ndarray:
    """[E]: each expert's share of the choices."""
    counts_E = np.bincount(routes.expert_ids[routes.expert_ids >= 0], minlength=experts)
    return counts_E / max(counts_E.sum(), 1)


def change(before: Routes, after: Routes) -> float:
    """Of the choices in `after`, the share that `before` did not make for the same token."""
    made_TxK = after.expert_ids >= 0
    kept_TxK = (after.expert_ids[:, :, None] == before.expert_ids[:, None]).any(-1)
    return float((made_TxK & ~kept_TxK).sum() / max(made_TxK.sum(), 1))


def together(routes: Routes, experts: int) -> np.ndarray:
    """[E, E]: of the tokens that go to a row's expert, the share that go to a column's too."""
    marks_TxE = np.zeros((len(routes.expert_ids), experts + 1), np.float32)
    np.put_along_axis(marks_TxE, routes.expert_ids, 1, 1)  # The id -1 marks the spare column.
    both_ExE = marks_TxE[:, :-1].T @ marks_TxE[:, :-1]
    return both_ExE / np.maximum(both_ExE.diagonal(), 1)[:, None] * (1 - np.eye(experts))


def typical_tokens(routes: Routes, expert: int, count: int) -> list[int]:
    """Those that add most to the KL divergence of the expert's tokens from all tokens."""
    is_text_T = routes.token_ids >= 0
    own = routes.token_ids[is_text_T & (routes.expert_ids == expert).any(1)]
    if not own.size:
        return []
    ids, counts = np.unique(own, return_counts=True)
    shares, usual = counts / own.size, np.bincount(routes.token_ids[is_text_T]) / is_text_T.sum()
    scores = shares * np.log(shares / usual[ids])
    return [int(ids[i]) for i in np.argsort(-scores, kind="stable")[:count] if scores[i] > 0]
