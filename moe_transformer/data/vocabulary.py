"""Makes the tokenizer that a config describes."""

import logging

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.data.cache import cached_bytes
from moe_transformer.data.problem import DataConfig, Dataset, Problem
from moe_transformer.data.tokenizers.published import PUBLISHED, published_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def learn(config: DataConfig, dataset: Dataset) -> Tokenizer:
    """Returns the config's tokenizer, learned if need be from the data set's sample."""
    if config.tokenizer.startswith(PUBLISHED):
        return published_tokenizer(config.tokenizer)
    kind = register.tokenizer[config.tokenizer]
    if not kind.learns:
        return kind()
    dataset.require_split("train")

    def train() -> bytes:
        _log.info("Learning a %s vocabulary from %s.", config.tokenizer, dataset.name)
        return kind.train(dataset.sample(), config.vocab_size)

    key = None
    if is_built_in(kind):
        key = dataset._sample_key(), config.tokenizer, config.vocab_size
    tokenizer = kind(cached_bytes("tokenizer", key, train))
    if tokenizer.vocab_size < config.vocab_size:
        _log.warning(
            "data.vocab_size=%d is too large for this corpus: the vocabulary shrinks to %d.",
            config.vocab_size,
            tokenizer.vocab_size,
        )
    return tokenizer


def with_own_tokenizer(config: Experiment, source: Problem, *, insist: bool = False) -> Experiment:
    """Data that is already tokens overrules a set's tokenizer, unless the caller `insist`s on it.

    A published one stays, as it may be the same under another name. It is checked with the data.
    """
    asked = config[DataConfig].tokenizer
    if asked.startswith(PUBLISHED) or not (stored := source.own_tokenizer()):
        return config
    name, tokenizer = stored
    if insist and name != asked:
        raise UserError(
            f"{source.name} was tokenised by {name}, and not by data.tokenizer={asked}. "
            "Leave that setting out."
        )
    return config.override({"data.tokenizer": name, "data.vocab_size": tokenizer.vocab_size})
