"""Makes the tokenizer that a config describes."""

import logging
from collections.abc import Iterator

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import is_built_in, register
from moe_transformer.data.cache import Cached
from moe_transformer.data.problem import DataConfig, Dataset, Problem
from moe_transformer.data.tokenizers.published import PUBLISHED, published_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def learn(config: DataConfig, dataset: Dataset) -> Tokenizer:
    """From the sample of a data set, which needs no tokenizer yet."""
    if config.tokenizer.startswith(PUBLISHED):
        return published_tokenizer(config.tokenizer)
    kind = register.tokenizer[config.tokenizer]
    if not kind.learns:
        return kind()
    dataset.require_split("train")

    def build() -> Iterator[bytes]:
        _log.info("Learning a %s vocabulary from %s.", config.tokenizer, dataset.name)
        yield kind.train(dataset.sample(), config.vocab_size)

    key = None
    if is_built_in(kind):
        key = dataset._sample_key(), config.tokenizer, config.vocab_size
    tokenizer = kind(Cached("tokenizer", key, build)[:].tobytes())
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
    given = config[DataConfig].tokenizer
    if given.startswith(PUBLISHED) or not (own := source.own_tokenizer()):
        return config
    name, tokenizer = own
    if insist and name != given:
        raise UserError(
            f"{source.name} was tokenised by {name}, and not by data.tokenizer={given}. "
            "Leave that setting out."
        )
    return config.override({"data.tokenizer": name, "data.vocab_size": tokenizer.vocab_size})
