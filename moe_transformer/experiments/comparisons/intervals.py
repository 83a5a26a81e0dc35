"""95% confidence intervals from a few seeds."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit


def margin(*samples: Sequence[float]) -> float | None:
    """Half the interval of one sample's mean (Student), or of the difference of two (Welch)."""
    if min(map(len, samples)) < 2:
        return None
    parts = [float(np.var(sample, ddof=1)) / len(sample) for sample in samples]
    if not (variance := sum(parts)):
        return 0.0
    freedom = 1 / sum(
        (p / variance) ** 2 / (len(s) - 1) for p, s in zip(parts, samples, strict=True)
    )
    return float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
