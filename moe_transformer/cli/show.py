"""`moe show`."""

import json
from typing import Annotated

import typer

from moe_transformer.cli import options
from moe_transformer.core.errors import UserError


def command(
    hparams: Annotated[str, typer.Option(metavar="NAME", help="See `moe list hparams`.")],
    problem: options.Problem = None,
    data: options.Data = None,
    settings: options.Settings = None,
    scale: options.Scale = None,
    paths: Annotated[
        bool, typer.Option("--paths", help="List the arrays' paths and shapes, and nothing else.")
    ] = False,
    as_json: options.Json = False,
    user_dir: options.UserDir = None,
) -> None:
    """Print a set's settings, parameters and FLOPs, without building the model.

    A learned vocabulary counts as data.vocab_size, unless --data is there to learn it from.
    Without --problem, classes and image sizes are the body's usual ones.
    """
    from moe_transformer.cli.configuring import configured
    from moe_transformer.core import config as configs
    from moe_transformer.core.registry import register
    from moe_transformer.models import abstract_model, model_size
    from moe_transformer.models.by_layer import placeholders
    from moe_transformer.models.model import require_fit, resolve
    from moe_transformer.models.switches import require_dense, require_switches
    from moe_transformer.storage.paths import locate

    config = resolve(configured(hparams, configs.parse_assignments(settings or ()), scale))
    require_switches(config, problem)
    vocab_size, tasks = config.data.expected_vocab_size(), ()
    if problem:
        config = resolve(config, register.problem[problem].sections)
        source = register.problem[problem](config, data and locate(data))
        require_fit(config, tasks := source.tasks(), problem)
        vocab_size = source.prepare().tokenizer.vocab_size if data else vocab_size
    elif data:
        raise UserError("--data needs --problem, which says how to read it.")
    require_dense(config, model := abstract_model(config, vocab_size, tasks))
    if paths:
        shapes = {path: list(array.shape) for path, array in placeholders(model).items()}
        lines = (f"{path:{max(map(len, shapes))}}  {shape}" for path, shape in shapes.items())
        print(json.dumps(shapes) if as_json else "\n".join(lines))
        return
    size = model_size(model, config.train.seq_len)
    if as_json:
        print(json.dumps({"config": config.to_dict(), **size}))
        return
    for key, value in configs.flatten(config.to_dict()).items():
        print(f"{key:31} {value}")
    print()
    for key, value in size.items():
        print(f"{key:31} {value:,}")
