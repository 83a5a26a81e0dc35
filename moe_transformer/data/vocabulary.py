"""Makes the tokenizer that a config describes."""

import logging
from collections.abc import Iterator

from moe_transformer.data.cache import Cached
from moe_transformer.data.problem import DataConfig, Dataset
from moe_transformer.data.tokenizer import Tokenizer
from moe_transformer.registry import register

_log = logging.getLogger(__name__)


def learn(config: DataConfig, dataset: Dataset) -> Tokenizer:
    """From the sample of a data set, which needs no tokenizer yet."""
    kind = register.tokenizer[config.tokenizer]
    if not kind.learns:
        return kind()
    dataset.require_split("train")

    def build() -> Iterator[bytes]:
        _log.info("Learning a %s vocabulary from %s.", config.tokenizer, dataset.name)
        yield kind.train(dataset.sample(), config.vocab_size)

    key = (dataset.fingerprint()["train"], dataset.tasks, config.tokenizer, config.vocab_size)
    tokenizer = kind(Cached("tokenizer", key, build)[:].tobytes())
    if tokenizer.vocab_size < config.vocab_size:
        _log.warning(
            "data.vocab_size=%d is too large for this corpus: the vocabulary shrinks to %d.",
            config.vocab_size,
            tokenizer.vocab_size,
        )
    return tokenizer
