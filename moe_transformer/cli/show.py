"""`moe show`."""

import json
from typing import Annotated

import typer

from moe_transformer.cli import options


def command(
    hparams: Annotated[str, typer.Option(metavar="NAME", help="See `moe list hparams`.")],
    problem: options.Problem = None,
    data: options.Data = None,
    settings: options.Settings = None,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Print a set's settings, parameters and FLOPs, without building the model.

    A learned vocabulary counts as data.vocab_size, unless --data is there to learn it from.
    """
    from moe_transformer import config as configs
    from moe_transformer.models import abstract_model, model_size
    from moe_transformer.models.model import resolve
    from moe_transformer.registry import register
    from moe_transformer.training.opening import DEFAULT_PROBLEM

    config = resolve(configs.hparams(hparams).override(configs.parse_assignments(settings or ())))
    source = register.problem[problem or DEFAULT_PROBLEM]
    if data:
        vocab_size = source(config, data).prepare().tokenizer.vocab_size
    else:
        vocab_size = config.data.expected_vocab_size()
    size = model_size(abstract_model(config, vocab_size), config.train.seq_len)
    if as_json:
        print(json.dumps({"config": config.to_dict(), **size}))
        return
    for key, value in configs.flatten(config.to_dict()).items():
        print(f"{key:28}{value}")
    print()
    for key, value in size.items():
        print(f"{key:28}{value:,}")
