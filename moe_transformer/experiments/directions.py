"""Whether a higher or a lower value is better, for the metrics that training logs."""

_HIGHER_IS_BETTER = {
    "accuracy": True,
    "reward": True,
    "margin": True,
    "tokens_per_second": True,
    "mfu": True,
    "loss": False,
    "aux_loss": False,
    "mtp_loss": False,
    "bits_per_byte": False,
    "bits_per_dim": False,
    "perplexity": False,
    "word_perplexity": False,
    "drop_rate": False,
    "seconds": False,
    "flops": False,
}


def higher_is_better(metric: str) -> bool | None:
    """Takes a key of metrics.jsonl. For any metric but these it is None, and the user must say."""
    return _HIGHER_IS_BETTER.get(metric.rpartition("/")[2])
