"""95% confidence intervals from a few seeds."""

from collections.abc import Sequence

import scipy.stats


def margin(*samples: Sequence[float]) -> float | None:
    """Half the interval of one sample's mean (Student), or of the difference of two (Welch)."""
    if min(map(len, samples)) < 2:
        return None
    if all(len(set(sample)) == 1 for sample in samples):
        return 0.0
    if len(samples) == 1:
        test = scipy.stats.ttest_1samp(samples[0], 0)
    else:
        test = scipy.stats.ttest_ind(*samples, equal_var=False)
    low, high = test.confidence_interval(0.95)
    return float(high - low) / 2
