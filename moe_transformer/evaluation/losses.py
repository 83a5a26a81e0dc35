"""The loss of each target token."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import entr

from moe_transformer.core.config import Experiment
from moe_transformer.core.registry import register
from moe_transformer.kernels.rows import logsumexp


@register.loss
def softmax(config: Experiment, logits_BxLxV: Array, targets_BxL: Array) -> Array:
    return token_losses(logits_BxLxV, targets_BxL)[0]


@register.loss
def focal(config: Experiment, logits_BxLxV: Array, targets_BxL: Array) -> Array:
    """Cross-entropy, times (1 - p) to the power `train.focal_gamma` (Lin et al., 2017)."""
    nats_BxL = softmax(config, logits_BxLxV, targets_BxL)
    # At p = 1, a power below 1 has no finite gradient.
    return (-jnp.expm1(-nats_BxL)).clip(1e-12) ** config.train.focal_gamma * nats_BxL


@register.loss
def sigmoid(config: Experiment, logits_BxLxV: Array, targets_BxL: Array) -> Array:
    """A yes-or-no question for each id."""
    labels_BxLxV = jax.nn.one_hot(targets_BxL, logits_BxLxV.shape[-1])
    return optax.sigmoid_binary_cross_entropy(logits_BxLxV, labels_BxLxV).sum(-1)


def token_losses(
    logits_BxLxV: Array, targets_BxL: Array, *, label_smoothing: Any = None, z_loss: Any = None
) -> tuple[Array, dict[str, Array]]:
    """Cross-entropy in nats, and by name the auxiliary terms that training adds to it."""
    log_z_BxL = logsumexp(logits_BxLxV)
    nats_BxL = log_z_BxL - jnp.take_along_axis(logits_BxLxV, targets_BxL[..., None], -1)[..., 0]
    terms = {}
    if label_smoothing is not None:
        # The sum is KL(smoothed target ‖ softmax), which a perfect model brings to 0.
        others = logits_BxLxV.shape[-1] - 1
        mean_other_BxL = ((log_z_BxL[..., None] - logits_BxLxV).sum(-1) - nats_BxL) / others
        entropy = entr(1 - label_smoothing) + others * entr(label_smoothing / others)
        terms["label_smoothing"] = label_smoothing * (mean_other_BxL - nats_BxL) - entropy
    if z_loss is not None:
        terms["z_loss"] = z_loss * log_z_BxL**2
    return nats_BxL, terms
